#include "model/random_weights.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <numbers>

#include "base/buffer.h"
#include "base/random.h"
#include "base/system.h"
#include "base/thread_pool.h"
#include "base/types.h"

namespace pd {
namespace {

class RandomWeights : public TensorSource {
 public:
  RandomWeights(DType type, float deviation, float key_norm_scale)
      : type_(type),
        width_(2 * std::numbers::sqrt3_v<float> * deviation),
        key_norm_scale_(key_norm_scale) {}

  bool has(const std::string& /*name*/) const override { return false; }

  Matrix get(const std::string& name, const std::vector<int>& shape) override {
    Matrix matrix = {type_, rows_in(shape), shape.back()};
    std::byte* data = tensors_.emplace_back(matrix.bytes()).data();
    matrix.data = data;
    const std::uint64_t key = XXH64(name.data(), name.size(), 0);
    const bool multiplies =
        name.find("norm") != std::string::npos || name.find("scal") != std::string::npos;
    float centre = multiplies ? 1 : 0;
    float scale = name.ends_with("k_norm.weight") ? key_norm_scale_ : 1;
    if (name.ends_with("A_log")) centre = -3;
    if (name.ends_with("conv1d.weight") || name.ends_with("conv.weight")) scale = 4;
    constexpr std::size_t kBatch = 4096;
    const std::size_t count = matrix.bytes() / size_of(type_);
    pool_.run(static_cast<int>(ceil_div(count, kBatch)), [&](int block, int /*thread*/) {
      std::array<float, kBatch> values;
      const std::size_t first = block * kBatch;
      const std::size_t n = std::min(kBatch, count - first);
      for (std::size_t i = 0; i < n; ++i) {
        values[i] = (centre + (random_unit(key, first + i) - 0.5F) * width_) * scale;
      }
      convert(values.data(), DType::kF32, data + first * size_of(type_), type_, n);
    });
    return matrix;
  }

 private:
  DType type_;
  float width_;
  float key_norm_scale_;
  std::vector<Buffer> tensors_;
  ThreadPool pool_{usable_cores()};
};

}  // namespace

std::unique_ptr<TensorSource> make_random_weights(DType type, float deviation,
                                                  float key_norm_scale) {
  return std::make_unique<RandomWeights>(type, deviation, key_norm_scale);
}

}  // namespace pd

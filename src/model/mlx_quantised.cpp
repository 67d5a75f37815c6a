#include "model/mlx_quantised.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "model/bit_stream.h"
#include "model/encodings/decoders.h"

namespace pd {
namespace {

class MlxQuantised : public Quantised {
 public:
  MlxQuantised(const Scheme& scheme, std::span<const std::byte> codes, const MappedFile& file,
               const Matrix& scales, const Matrix& biases)
      : Quantised(scheme, fmt::format("mlx{}", scheme.bits)),
        codes_(codes),
        row_bytes_(codes.size() / scales.rows),
        file_(file),
        scales_(scales),
        biases_(biases) {}

  void decode(int row, CodedRow& out) const override {
    unpack_codes(stored(row).data(), scheme().bits, out.codes);
    std::memcpy(out.scales.data(), scales_.row(row), out.scales.size());
    std::memcpy(out.mins.data(), biases_.row(row), out.mins.size());
  }

  std::span<const std::byte> stored(int row) const override {
    return codes_.subspan(row * row_bytes_, row_bytes_);
  }

  void release(Range rows) const override {
    file_.release(codes_.subspan(rows.begin * row_bytes_, rows.size() * row_bytes_));
    scales_.release(rows);
    biases_.release(rows);
  }

 private:
  std::span<const std::byte> codes_;
  std::size_t row_bytes_;
  const MappedFile& file_;
  Matrix scales_;
  Matrix biases_;
};

}  // namespace

// MLX keeps X.weight as [rows, cols * bits / 32], and X.scales and X.biases as [rows, blocks].
std::unique_ptr<Quantised> find_mlx_quantised(const encodings::Tensors& tensors,
                                              const std::string& name,
                                              const encodings::Shape& shape) {
  const encodings::Tensor* codes = tensors.find(name);
  if (!codes || codes->dtype != "U32") return nullptr;
  const std::string module = encodings::module_of(name);
  const encodings::Tensor& scales = tensors.require(module + ".scales");
  const int cols = shape.cols();
  const auto width = [&](const encodings::Tensor& part) {
    return part.shape.empty()
               ? 1
               : static_cast<int>(std::clamp<std::uint64_t>(part.shape.back(), 1, cols));
  };
  const int words = width(*codes);
  const int blocks = width(scales);
  const int bits = static_cast<int>(std::int64_t{32} * words / cols);
  const Scheme scheme = affine_scheme(bits, cols / blocks, tensors.float_type(scales));
  if (!scheme.supported() || scheme.block * blocks != cols || cols / 32 * bits != words) {
    tensors.refuse(
        *codes,
        fmt::format(
            "has shape {} and scales of shape {}, which for {} columns is not 2 to 6 or 8 "
            "bits in groups of 32, 64 or 128; use the matching config, or convert the model again",
            codes->shape, scales.shape, cols));
  }
  tensors.require(name, shape.with_cols(words));
  const encodings::Shape factors(shape.with_cols(blocks));
  const Matrix biases = tensors.plain(module + ".biases", factors);
  if (biases.type != scheme.scale_type) {
    tensors.refuse(*codes, "has scales and biases of two types; download it again");
  }
  return std::make_unique<MlxQuantised>(scheme, codes->bytes, *codes->file,
                                        tensors.plain(scales.name, factors), biases);
}

}  // namespace pd

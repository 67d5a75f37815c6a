#pragma once

#include <mlx/fast.h>

#include <map>
#include <optional>
#include <span>
#include <utility>

#include "backends/mlx/module/elementwise.h"
#include "base/thread_pool.h"

// What the parts of a model share as they are copied into MLX's memory.
namespace pd::mlx {

// The type of the KV, and of all that a layer computes from normalised numbers. Those stay far
// inside f16's range, and its steps are eight times finer than bf16's.
constexpr DType inner_type(DType type) { return type == DType::kBF16 ? DType::kF16 : type; }

inline mx::array upload(std::span<const float> values, DType type = DType::kF32) {
  mx::array vector = allocate({static_cast<int>(values.size())}, type);
  convert(values.data(), DType::kF32, vector.data<void>(), type, values.size());
  return vector;
}

// Along the last axis. Without a weight it is plain rms.
struct Norm {
  std::optional<mx::array> weight;
  float eps = 0;

  mx::array operator()(const mx::array& x) const { return mx::fast::rms_norm(x, weight, eps); }
};

struct Loading {
  const ModelSpec& spec;
  DType type;  // see Transformer
  ThreadPool& pool;
  std::map<std::pair<Activation, mx::Dtype::Val>, Elementwise> kernels;

  DType inner() const { return inner_type(type); }
  // A result that has its own norm is free to be of any size, and Gemma's do outgrow f16.
  bool has_output_norms(int layer) const { return spec.layers[layer].output_norm_eps.has_value(); }
  Norm norm(std::span<const float> weight) const { return {upload(weight), spec.norm_eps}; }
  // Layers that are alike get the same kernel.
  Elementwise shared_gating(Activation activation, mx::Dtype result) {
    return kernels.try_emplace({activation, result.val()}, gating(activation, result))
        .first->second;
  }
};

}  // namespace pd::mlx

#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "device/panels.h"
#include "model/layer_weights.h"
#include "model/spec.h"

namespace pd {

// Matrices that a GPU has no room for, held and multiplied by the host. They lie in one block, in
// the order in which they were given, as host_bytes says. For one thread at a time.
class HostProducts {
 public:
  struct Choice {
    int expert = 0;
    float weight = 0;  // with 0, it is left out
  };

  virtual ~HostProducts() = default;

  virtual int lanes() const = 0;
  virtual std::span<const std::byte> block() const = 0;  // in pages of its own
  virtual const std::byte* data_of(const Matrix& matrix) const = 0;

  // `out` gets each matrix times `x`, as [rows][its own rows], one after the other.
  virtual void multiply(std::span<const Matrix* const> matrices, const float* x, int rows,
                        float* out) = 0;
  // Each row of `out` is the weighted sum of its experts, whose `choices` are [rows][chosen].
  virtual void run_experts(const MlpSpec& spec, std::span<const MlpWeights> experts,
                           std::span<const Choice> choices, const float* x, int rows,
                           float* out) = 0;
};

// The matrices must outlive the result. Throws Error.
using MakeHostProducts = std::function<std::unique_ptr<HostProducts>(
    std::span<const Matrix* const> matrices, int threads)>;

}  // namespace pd

#include "backends/cuda/products.h"

#include <algorithm>

namespace pd::cuda {
namespace {

// Up to here, unpacking for each 32 tokens costs less than a trip through memory.
constexpr int kFewTokens = 64;

bool is_plain(const Projection& weight) {
  return std::ranges::none_of(weight.parts, &DeviceMatrix::packed);
}

DeviceMatrix as_plain(const Projection& weight, const std::byte* data) {
  return {data, weight.type(), weight.rows, weight.cols};
}

}  // namespace

Products::Products(const Launch& launch, const DeviceWeights& weights)
    : launch_(launch), blas_(launch.stream) {
  for (const DeviceWeights::Layer& w : weights.layers) {
    for (const Projection* weight : w.projections()) {
      if (is_plain(*weight)) continue;
      scratch_bytes_ = std::max(scratch_bytes_, as_plain(*weight, nullptr).bytes());
    }
  }
  scratch_ = device_zeros(scratch_bytes_);
}

void Products::multiply(const Projection& weight, const void* x, int tokens, void* out,
                        DType out_type, bool accumulate) {
  // Only the head can be too large for the scratch, and it is never a mixture.
  const bool expands = tokens > kFewTokens && as_plain(weight, nullptr).bytes() <= scratch_bytes_;
  if (!expands && std::ranges::all_of(weight.parts, &DeviceMatrix::packed)) {
    for (const DeviceMatrix& part : weight.parts)
      packed_product(launch_, {part, x, tokens, out, out_type, weight.rows, accumulate});
    return;
  }
  blas_.multiply(is_plain(weight) ? as_plain(weight, weight.parts.front().data) : expanded(weight),
                 x, tokens, out, out_type, accumulate);
}

DeviceMatrix Products::expanded(const Projection& weight) const {
  const DeviceMatrix whole = as_plain(weight, scratch_.get());
  const std::size_t pitch = whole.cols * size_of(whole.type);
  for (const DeviceMatrix& part : weight.parts) {
    if (part.packed) {
      expand({launch_.stream}, part, scratch_.get());
    } else {
      check(cudaMemcpy2DAsync(scratch_.get() + part.first_out * pitch, part.out_step * pitch,
                              part.data, pitch, pitch, part.rows, cudaMemcpyDeviceToDevice,
                              launch_.stream));
    }
  }
  return whole;
}

}  // namespace pd::cuda

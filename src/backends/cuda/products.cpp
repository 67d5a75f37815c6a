#include "backends/cuda/products.h"

#include <algorithm>

namespace pd::cuda {
namespace {

// Up to here, unpacking for each 32 tokens costs less than a trip through memory.
constexpr int kFewTokens = 64;

bool is_plain(const Projection& weight) {
  return std::ranges::none_of(weight.parts, &DeviceMatrix::packed);
}

int real_rows(const Projection& weight) {
  int rows = 0;
  for (const DeviceMatrix& part : weight.parts) rows += part.rows;
  return rows;
}

DeviceMatrix as_plain(const Projection& weight, const std::byte* data) {
  return {data, weight.parts.front().type, weight.rows, weight.cols};
}

}  // namespace

Products::Products(const Launch& launch, const DeviceWeights& weights)
    : launch_(launch), blas_(launch.stream) {
  for (const DeviceWeights::Layer& w : weights.layers) {
    for (const Projection* weight : {&w.qkv, &w.out, &w.gate_up, &w.down}) {
      if (is_plain(*weight)) continue;
      scratch_bytes_ = std::max(scratch_bytes_, as_plain(*weight, nullptr).bytes());
    }
  }
  if (scratch_bytes_ > 0) scratch_ = device_zeros(scratch_bytes_);
}

void Products::multiply(const Projection& weight, const void* x, int tokens, void* out,
                        DType out_type, bool accumulate) {
  // Only the head can be too large for the scratch. It is never a mixture, and nothing reads its
  // padding, which packed_product does not write.
  const bool expands = (tokens > kFewTokens || real_rows(weight) < weight.rows) &&
                       as_plain(weight, nullptr).bytes() <= scratch_bytes_;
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
  if (const int filled = real_rows(weight); filled < whole.rows) {
    check(cudaMemsetAsync(scratch_.get() + filled * pitch, 0, (whole.rows - filled) * pitch,
                          launch_.stream));
  }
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

#include "backends/cuda/products.h"

namespace pd::cuda {

Products::Products(cudaStream_t stream, const Gpu& gpu) : stream_(stream) {
  const std::size_t parts =
      SplitScratch::kPartsPerSm * static_cast<std::size_t>(gpu.multiprocessors);
  partial_sums_ = device_zeros<float>(parts * SplitScratch::kPartSums);
  arrivals_ = device_zeros<unsigned>(parts * SplitScratch::kPartArrivals);
}

bool Products::goes_to_blas(const Projection& weight) {
  return weight.parts.size() == 1 && !weight.parts.front().packed;
}

Blas& Products::blas() { return blas_ ? *blas_ : blas_.emplace(stream_); }

void Products::multiply(const Launch& launch, const Projection& weight, Product args) {
  args.width = weight.rows;
  args.scratch = {partial_sums_.get(), arrivals_.get()};
  for (const DeviceMatrix& part : weight.parts) {
    args.weight = part;
    (part.packed ? packed_product : plain_product)(launch, args);
  }
}

}  // namespace pd::cuda

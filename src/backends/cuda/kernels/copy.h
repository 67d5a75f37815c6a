#pragma once

#include "backends/cuda/kernels/kernels.h"

namespace pd::cuda {

// Between device or pinned memory, in whole multiples of 16 bytes. The driver's own copy would wait
// behind any weights that are on their way to the card.
void copy_by_kernel(cudaStream_t stream, const std::byte* from, std::byte* to, std::size_t bytes);

}  // namespace pd::cuda

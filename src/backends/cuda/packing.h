#pragma once

#include <cstddef>
#include <functional>

#include "backends/cuda/kernels/matrix.h"
#include "base/thread_pool.h"

namespace pd::cuda {

// Writes matrix.bytes() to `out`, in host memory. Many threads call `decode` at once.
void pack(const DeviceMatrix& matrix, const std::function<void(int row, CodedRow&)>& decode,
          ThreadPool& pool, std::byte* out);

}  // namespace pd::cuda

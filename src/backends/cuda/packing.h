#pragma once

#include <cstddef>
#include <functional>

#include "backends/cuda/kernels/matrix.h"
#include "base/thread_pool.h"

namespace pd::cuda {

// Returns false for a row that is only padding. Many threads call it at once.
using DecodeRow = std::function<bool(int row, CodedRow&)>;

// Writes those strips of the matrix to `out`, in host memory.
void pack(const DeviceMatrix& matrix, Range strips, const DecodeRow& decode, ThreadPool& pool,
          std::byte* out);

}  // namespace pd::cuda

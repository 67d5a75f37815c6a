#pragma once

#include <algorithm>
#include <span>

#include "base/thread_pool.h"
#include "model/matrix.h"

// For copying matrices into MLX's memory, one on top of the next.
namespace pd::mlx {

inline int total_rows(std::span<const Matrix> matrices) {
  int rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.rows;
  return rows;
}

// Calls copy(rows) for runs of rows, on the pool's threads, and then gives their file pages back.
template <class Copy>
void copy_in_runs(const Matrix& matrix, ThreadPool& pool, const Copy& copy) {
  constexpr int kRun = 64;
  pool.run(ceil_div(matrix.rows, kRun), [&](int run, int /*thread*/) {
    copy(Range{run * kRun, std::min(matrix.rows, (run + 1) * kRun)});
  });
  matrix.release({0, matrix.rows});
}

}  // namespace pd::mlx

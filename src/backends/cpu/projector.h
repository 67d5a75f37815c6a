#pragma once

#include <initializer_list>
#include <map>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/weights.h"
#include "base/buffer.h"
#include "base/thread_pool.h"

namespace pd::cpu {

// Products of one input with some weights, of whatever types. It lays the input out once in each
// way that they need, and picks the kernels.
class Projector {
 public:
  struct Input {
    const float* values = nullptr;  // [tokens][the weights' columns]
    int tokens = 0;
    std::span<const float> norm;  // if given, the weight of an RMS norm to apply first
  };

  Projector(const Kernels& kernels, ThreadPool& pool, float norm_eps)
      : kernels_(kernels), pool_(pool), norm_eps_(norm_eps), scratch_(pool.size()) {}

  // Runs on the pool. The other functions work on this input, which must stay as it is.
  void prepare(const Input& input, std::initializer_list<const Weight*> weights);

  // Cuts the rows of some weights, one after the other, into tasks that even out among the threads.
  struct Task {
    int weight = 0;  // an index into `heights`
    Range rows;
  };
  std::span<const Task> cut(std::initializer_list<int> heights);  // valid until the next call

  // out[token][row] = (or +=) the product, for a task's rows. For the pool's threads to call.
  void multiply(const Weight& weight, Range rows, float* out, bool accumulate, int thread) const;

 private:
  // How a weight of plain numbers wants its input.
  enum class Layout { kRows, kTiles, kMatrixTiles };

  bool fills_matrix_unit() const { return kernels_.matrix && tokens_ >= kMatrixTokens; }
  Layout layout_for(DType type) const;
  int task_rows(int total, int left) const;
  void prepare_tokens(const Input& input, Range tokens);

  const Kernels& kernels_;
  ThreadPool& pool_;
  float norm_eps_;

  int tokens_ = 0;
  int cols_ = 0;
  bool any_tiles_ = false;
  bool any_matrix_tiles_ = false;
  std::vector<int> centres_;       // that the quantised weights have
  const float* values_ = nullptr;  // after any norm
  Buffer normed_, tiles_, matrix_tiles_;
  std::map<int, Buffer> rounded_;  // by centre
  std::vector<Task> tasks_;
  std::vector<Buffer> scratch_;  // [threads]
};

}  // namespace pd::cpu

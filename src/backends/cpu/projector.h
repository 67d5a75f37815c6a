#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/weights.h"
#include "base/buffer.h"
#include "base/thread_pool.h"

namespace pd::cpu {

// Runs any number of products in one round of the pool: add inputs, add their products, then run.
// It lays each input out once in each way that its weights need, and picks the kernels.
class Projector {
 public:
  struct Input {
    const float* values = nullptr;  // [tokens][the weights' columns]
    int tokens = 0;
    std::span<const float> norm;  // if given, the weight of an RMS norm to apply first
    const int* picks = nullptr;   // only with a norm: each token's row of `values`
  };
  struct Output {
    float* values = nullptr;  // [tokens][the weight's rows]
    bool accumulate = false;
  };

  Projector(const Kernels& kernels, ThreadPool& pool, float norm_eps)
      : kernels_(kernels), pool_(pool), norm_eps_(norm_eps), scratch_(pool.size()) {}

  // Returns a number that stands for the input until the end of the next run.
  int add_input(const Input& input);
  int tokens(int input) const { return operands_[input].input.tokens; }

  // Products start in the order that they are added, so the largest should come first.
  void add(int input, const Weight& weight, Output out);
  // out = activation(gate * input, up * input). `spare` is as large as `out`.
  void add_gated(int input, const Weights::Mlp& mlp, Activation activation, float* out,
                 float* spare);
  void run();
  // Drops what has been added, as run does at its end.
  void clear();

  // All three steps for one product.
  void project(const Input& input, const Weight& weight, Output out);

 private:
  // How a weight of plain numbers wants its input.
  enum class Layout { kRows, kTiles, kMatrixTiles };

  // An input, and which copies of it are needed.
  struct Operand {
    Input input;
    int cols = 0;
    bool any_tiles = false;
    bool any_matrix_tiles = false;
    unsigned centres = 0;  // that the quantised weights have: see centre_bit
    // Offsets in copies_. The rounded ones follow each other, from the lowest centre.
    std::size_t normed = 0, tiles = 0, matrix_tiles = 0, rounded = 0;

    std::size_t count() const { return static_cast<std::size_t>(input.tokens) * cols; }
    std::size_t rounded_bytes() const;  // for one centre
  };
  struct Job {
    int input = 0;
    const Weight* weight = nullptr;
    Output out;
    const Weight* up = nullptr;  // with the next two, only for add_gated
    float* spare = nullptr;
    Activation activation = Activation::kSilu;
  };
  // Some tokens of an operand, or some rows of a job.
  struct Task {
    int index = 0;
    Range part;
  };

  bool fills_matrix_unit(int tokens) const { return kernels_.matrix && tokens >= kMatrixTokens; }
  Layout layout_for(DType type, int tokens) const;
  void note_needs(Operand& operand, const Weight& weight) const;
  void make_room();
  float* copy_at(std::size_t offset) const;
  const float* values_of(const Operand& operand) const;  // after any norm
  Int8Chunk* rounded_of(const Operand& operand, int centre) const;
  void prepare();
  void prepare_tokens(const Operand& operand, Range tokens) const;
  void cut_jobs();
  int task_rows(const Operand& operand, int total, int left) const;
  void run_task(const Job& job, Range rows, int thread) const;
  void multiply(const Operand& operand, const Weight& weight, Range rows, Output out,
                int thread) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  float norm_eps_;

  std::vector<Operand> operands_;
  std::vector<Job> jobs_;
  std::vector<Task> tasks_;
  Buffer copies_;
  std::vector<Buffer> scratch_;  // [threads]
};

}  // namespace pd::cpu

#include "backends/cpu/weights.h"

#include <algorithm>

#include "backends/cpu/panels.h"
#include "base/error.h"
#include "base/system.h"
#include "base/thread_pool.h"

namespace pd::cpu {
namespace {

// Large enough that threads seldom fill the same huge page.
constexpr std::size_t kTaskBytes = 4 << 20;

struct Task {
  const Matrix* matrix = nullptr;
  Range rows;
  std::byte* panels = nullptr;
};

}  // namespace

Weights::Weights(std::shared_ptr<const Model> model, int lanes, int threads)
    : model_(std::move(model)), head_{model_->head} {
  for (const LayerWeights& w : model_->layers) {
    const AttentionWeights& a = w.attention;
    layers_.push_back({{a.q}, {a.k}, {a.v}, {a.out}, {w.mlp.gate}, {w.mlp.up}, {w.mlp.down}});
  }
  std::vector<Weight*> packed = {&head_};
  for (Layer& w : layers_) {
    packed.insert(packed.end(), {&w.q, &w.k, &w.v, &w.out, &w.gate, &w.up, &w.down});
  }
  std::erase_if(packed, [](const Weight* weight) { return !weight->matrix.quantised; });
  if (packed.empty()) return;

  const auto bytes_of = [&](const Matrix& matrix) {
    return round_up<std::size_t>(ceil_div(matrix.rows, lanes) * panel_bytes(matrix, lanes), 64);
  };
  std::size_t total = 0;
  for (const Weight* weight : packed) total += bytes_of(weight->matrix);
  if (const std::size_t free = available_memory(); total > free) {
    fail("the weights need {} of memory, and {} is free; use a smaller model or type",
         format_bytes(total), format_bytes(free));
  }
  panels_ = Buffer(total);

  std::vector<Task> tasks;
  std::byte* next = panels_.data();
  for (Weight* weight : packed) {
    const Matrix& matrix = weight->matrix;
    const int step = lanes * static_cast<int>(ceil_div(kTaskBytes, panel_bytes(matrix, lanes)));
    for (int row = 0; row < matrix.rows; row += step) {
      tasks.push_back({&matrix, {row, std::min(row + step, matrix.rows)}, next});
    }
    weight->panels = next;
    next += bytes_of(matrix);
  }
  ThreadPool(threads).run(static_cast<int>(tasks.size()), [&](int index, int /*thread*/) {
    const Task& task = tasks[index];
    pack_panels(*task.matrix, task.rows, lanes, task.panels);
    task.matrix->release(task.rows);
  });
  // Reading a page brings its neighbours back in.
  for (const Weight* weight : packed) weight->matrix.release({0, weight->matrix.rows});
}

}  // namespace pd::cpu

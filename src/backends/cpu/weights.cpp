#include "backends/cpu/weights.h"

#include <algorithm>

#include "backends/cpu/panels.h"
#include "base/system.h"
#include "base/thread_pool.h"

namespace pd::cpu {
namespace {

// Large enough that threads seldom fill the same huge page.
constexpr std::size_t kTaskBytes = 4 << 20;

struct Task {
  const Matrix* matrix = nullptr;
  Range rows;
  std::byte* place = nullptr;
};

Weights::Mlp unpacked(const MlpWeights& w) {
  return {{w.gate, w.gate_bias}, {w.up, w.up_bias}, {w.down, w.down_bias}};
}

Weights::Latent unpacked(const LatentAttentionWeights& w) {
  Weights::Latent latent = {{w.q_down}, {w.q_plain}, {w.q_rope}, {w.latent}, {w.k_rope}, {w.out}};
  for (const Matrix& head : w.k_up) latent.k_up.push_back({head});
  for (const Matrix& head : w.v_up) latent.v_up.push_back({head});
  return latent;
}

Weights::Recurrent unpacked(const RecurrentWeights& w) {
  return {{w.q}, {w.k}, {w.v}, {w.gate}, {w.step}, {w.strength}, {w.out}};
}

Matrix one_row(std::span<const float> row) {
  return {DType::kF32, 1, static_cast<int>(row.size()), std::as_bytes(row).data()};
}

Weights::Layer unpacked(const LayerWeights& w, const Mixer& mixer) {
  const AttentionWeights& a = w.attention;
  const auto* attention = std::get_if<AttentionSpec>(&mixer);
  Weights::Layer layer = {.q = {a.q, a.q_bias},
                          .k = {a.k, a.k_bias},
                          .v = attention && attention->v_from_k ? Weight() : Weight{a.v, a.v_bias},
                          .gate = {a.gate},
                          .out = {a.out, a.out_bias},
                          .latent = unpacked(w.latent),
                          .recurrent = unpacked(w.recurrent),
                          .mlp = unpacked(w.mlp),
                          .router = {w.experts.router, w.experts.router_bias},
                          .shared_gate = {one_row(w.experts.shared_gate)},
                          .input_projection = {w.input.projection},
                          .input_gate = {w.input.gate},
                          .input_out = {w.input.out}};
  for (const MlpWeights& expert : w.experts.each) layer.experts.push_back(unpacked(expert));
  return layer;
}

}  // namespace

Weights::Weights(std::shared_ptr<const Model> model, int lanes, int threads,
                 std::shared_ptr<const Weights> target)
    : model_(std::move(model)),
      target_(std::move(target)),
      head_(target_ ? target_->head_ : Weight{model_->head}) {
  if (model_->join) join_ = {model_->join->matrix};
  for (int layer = 0; layer < model_->spec.layer_count(); ++layer) {
    layers_.push_back(unpacked(model_->layers[layer], model_->spec.layers[layer].mixer));
  }
  std::vector<Weight*> packed = {&head_, &join_};
  for (Layer& w : layers_) {
    Latent& l = w.latent;
    packed.insert(packed.end(), {&l.q_down, &l.latent, &l.k_rope, &l.q_plain, &l.q_rope, &l.out});
    for (Weight& head : l.k_up) packed.push_back(&head);
    for (Weight& head : l.v_up) packed.push_back(&head);
    Recurrent& r = w.recurrent;
    packed.insert(packed.end(), {&r.gate, &r.v, &r.q, &r.k, &r.step, &r.strength, &r.out});
    packed.insert(packed.end(), {&w.q, &w.k, &w.v, &w.gate, &w.out, &w.mlp.gate, &w.mlp.up,
                                 &w.mlp.down, &w.router});
    for (Mlp& one : w.experts) packed.insert(packed.end(), {&one.gate, &one.up, &one.down});
    packed.insert(packed.end(), {&w.input_projection, &w.input_gate, &w.input_out});
  }
  std::erase_if(packed,
                [](const Weight* weight) { return !weight->matrix.quantised || weight->panels; });
  const std::size_t free = available_memory();
  const auto bytes = [&](const Weight* weight) { return host_bytes(weight->matrix, lanes); };
  std::size_t total = 0;
  for (const Weight* weight : packed) total += bytes(weight);
  if (total > free) {
    for (; total > free / 2; packed.pop_back()) total -= bytes(packed.back());
  }
  if (packed.empty()) return;
  panels_ = Buffer(total);
  pack_weights(packed, lanes, threads, panels_.data());
}

void pack_weights(std::span<Weight* const> weights, int lanes, int threads, std::byte* block) {
  std::vector<Task> tasks;
  std::vector<Matrix> given;
  given.reserve(weights.size());
  for (Weight* weight : weights) {
    const Matrix& matrix = given.emplace_back(weight->matrix);
    const int step = lanes * static_cast<int>(ceil_div(kTaskBytes, panel_bytes(matrix, lanes)));
    for (int row = 0; row < matrix.rows; row += step) {
      tasks.push_back(
          {&matrix, {row, std::min(row + step, matrix.rows)}, block + row * matrix.row_bytes()});
    }
    (matrix.quantised ? weight->panels : weight->matrix.data) = block;
    weight->matrix.file = nullptr;
    block += host_bytes(matrix, lanes);
  }
  // Reading a page brings its neighbours back in, and they add up among many small matrices. So
  // rows are given back again once the tasks around them have ended, and all once more at the end.
  const int lag = 16 + 4 * threads;
  ThreadPool(threads).run(static_cast<int>(tasks.size()), [&](int index, int /*thread*/) {
    const auto& [matrix, rows, place] = tasks[index];
    if (matrix->quantised) {
      pack_panels(*matrix, rows, lanes, place);
    } else {
      std::copy(matrix->row(rows.begin), matrix->row(rows.end), place);
    }
    matrix->release(rows);
    if (index >= lag) tasks[index - lag].matrix->release(tasks[index - lag].rows);
  });
  for (const Matrix& matrix : given) matrix.release({0, matrix.rows});
}

}  // namespace pd::cpu

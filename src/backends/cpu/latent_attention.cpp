#include "backends/cpu/latent_attention.h"

#include <algorithm>
#include <array>

namespace pd::cpu {

void LatentAttentionMixer::run(const LatentAttentionSpec& spec, int layer, bool outputs_only,
                               Projector::Output out) {
  const Weights::Latent& w = batch_.weights->layer(layer).latent;
  store_rows(spec, layer);
  if (outputs_only) batch_.keep_output_rows({&q_down_});
  if (batch_.rows.empty()) return;
  make_queries(spec, layer);

  const AttentionSpec shared = {.heads = spec.heads,
                                .kv_heads = 1,
                                .head_dim = spec.row_dim(),
                                .score_scale = spec.score_scale};
  attention_.attend(shared, layer, queries_, means_, spec.latent);
  results_.reshape(batch_.size(), spec.heads * spec.value_dim);
  project_heads(w.v_up, means_, spec.row_dim(), results_, spec.value_dim);
  batch_.projector.project({results_.data(), batch_.size()}, w.out, out);
}

// The queries' first product has the same input, so it goes along.
void LatentAttentionMixer::store_rows(const LatentAttentionSpec& spec, int layer) {
  const LayerWeights& w = batch_.model.layers[layer];
  const Weights::Latent& matrices = batch_.weights->layer(layer).latent;
  Projector& projector = batch_.projector;
  const int input = projector.add_input(batch_.normed(w.mixer_norm));
  q_down_.reshape(batch_.size(), spec.q_rank);
  if (spec.q_rank > 0) projector.add(input, matrices.q_down, {q_down_.data()});
  projector.add(input, matrices.latent, {latent_.reshape(batch_.size(), spec.latent)});
  projector.add(input, matrices.k_rope, {k_rope_.reshape(batch_.size(), spec.rope_dim)});
  projector.run();

  batch_.for_each_row([&](int row) {
    std::array<float, ModelSpec::kMaxHeadDim> cached;
    batch_.kernels.rms_norm(latent_.row(row), w.latent.latent_norm.data(), spec.latent,
                            batch_.spec.norm_eps, cached.data());
    std::copy_n(k_rope_.row(row), spec.rope_dim, &cached[spec.latent]);
    batch_.kernels.rotate(&cached[spec.latent], attention_.angles(spec.rope, row), spec.rope_dim);
    attention_.store(layer, row, cached.data(), &cached[spec.row_dim() / 2]);
  });
}

void LatentAttentionMixer::make_queries(const LatentAttentionSpec& spec, int layer) {
  const LayerWeights& w = batch_.model.layers[layer];
  const Weights::Latent& matrices = batch_.weights->layer(layer).latent;
  Projector& projector = batch_.projector;
  const int rows = batch_.size();
  const int input =
      projector.add_input(spec.q_rank > 0 ? Projector::Input{q_down_.data(), rows, w.latent.q_norm}
                                          : batch_.normed(w.mixer_norm));
  projector.add(input, matrices.q_plain, {q_plain_.reshape(rows, spec.heads * spec.plain_dim)});
  projector.add(input, matrices.q_rope, {q_rope_.reshape(rows, spec.heads * spec.rope_dim)});
  projector.run();

  queries_.reshape(rows, spec.heads * spec.row_dim());
  project_heads(matrices.k_up, q_plain_, spec.plain_dim, queries_, spec.row_dim());
  batch_.for_each_row([&](int row) {
    for (int head = 0; head < spec.heads; ++head) {
      float* turned = queries_.row(row) + head * spec.row_dim() + spec.latent;
      std::copy_n(q_rope_.row(row) + head * spec.rope_dim, spec.rope_dim, turned);
      batch_.kernels.rotate(turned, attention_.angles(spec.rope, row), spec.rope_dim);
    }
  });
}

// Each head's part of `from` goes through its own matrix, to its part of `to`. The steps are from
// one head of a row to the next.
void LatentAttentionMixer::project_heads(std::span<const Weight> weights, const Activations& from,
                                         int from_step, const Activations& to, int to_step) {
  Projector& projector = batch_.projector;
  const int heads = static_cast<int>(weights.size());
  const int rows = batch_.size();
  const Matrix& shape = weights.front().matrix;
  head_inputs_.reshape(heads * rows, shape.cols);
  head_outputs_.reshape(heads * rows, shape.rows);
  batch_.for_each_row([&](int row) {
    for (int head = 0; head < heads; ++head) {
      std::copy_n(from.row(row) + head * from_step, shape.cols,
                  head_inputs_.row(head * rows + row));
    }
  });
  for (int head = 0; head < heads; ++head) {
    projector.add(projector.add_input({head_inputs_.row(head * rows), rows}), weights[head],
                  {head_outputs_.row(head * rows)});
  }
  projector.run();
  batch_.for_each_row([&](int row) {
    for (int head = 0; head < heads; ++head) {
      std::copy_n(head_outputs_.row(head * rows + row), shape.rows, to.row(row) + head * to_step);
    }
  });
}

}  // namespace pd::cpu

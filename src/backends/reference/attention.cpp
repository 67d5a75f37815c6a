#include "backends/reference/attention.h"

namespace pd::reference {
namespace {

// Each query head takes a weighted mean of the values that `position` sees.
void attend(const AttentionSpec& spec, const Vector& sinks, int position, const float* q,
            const LayerKv& kv, float* out) {
  const Range visible = {spec.first_visible(position), position + 1};
  const float factor = spec.scale() * spec.query_growth.at(position);
  const int dim = spec.head_dim;
  for (int head = 0; head < spec.heads; ++head) {
    const auto offset = [&](int t) {
      return static_cast<std::size_t>(visible.begin + t) * spec.kv_dim() +
             head / spec.group() * dim;
    };
    Vector scores(visible.size());
    for (int t = 0; t < visible.size(); ++t) {
      scores[t] = dot(&q[head * dim], &kv.keys[offset(t)], dim) * factor;
    }
    if (spec.sinks) scores.push_back(sinks[head]);
    softmax(scores);
    for (int t = 0; t < visible.size(); ++t) {
      for (int i = 0; i < dim; ++i) out[head * dim + i] += scores[t] * kv.values[offset(t) + i];
    }
  }
}

}  // namespace

void rotate(Vector& x, int heads, int head_dim, const Rope& rope, int start) {
  const int half = rope.dim() / 2;
  Vector angles(rope.dim());
  float* head = x.data();
  for (int position = start; head < x.data() + x.size(); ++position) {
    rope.angles(position, angles);
    for (int done = 0; done < heads; ++done, head += head_dim) {
      for (int i = 0; i < half; ++i) {
        const float cos = angles[i];
        const float sin = angles[half + i];
        const float a = head[i];
        const float b = head[half + i];
        head[i] = a * cos - b * sin;
        head[half + i] = b * cos + a * sin;
      }
    }
  }
}

Vector attention(const Model& model, int layer, int start, const Vector& input,
                 std::span<LayerKv> kv) {
  const AttentionSpec& spec = model.spec.attention(layer);
  const AttentionWeights& w = model.layers[layer].attention;
  const Rope& rope = model.spec.ropes[spec.rope];
  const float eps = model.spec.norm_eps;

  // RoPE belongs here, in every layer: the next layer's keys and values depend on this one's
  // attention, so they cannot be given positions afterwards.
  Vector q = linear(w.q, input, w.q_bias);
  if (spec.qk_norm) q = rms_norm(q, w.q_norm, eps);
  rotate(q, spec.heads, spec.head_dim, rope, start);
  if (!spec.kv_from) {
    Vector k = linear(w.k, input, w.k_bias);
    Vector v = linear(w.v, input, w.v_bias);
    if (spec.qk_norm) k = rms_norm(k, w.k_norm, eps);
    if (spec.v_norm) v = rms(v, spec.head_dim, eps);
    rotate(k, spec.kv_heads, spec.head_dim, rope, start);
    kv[layer].keys.insert(kv[layer].keys.end(), k.begin(), k.end());
    kv[layer].values.insert(kv[layer].values.end(), v.begin(), v.end());
  }

  Vector attended(q.size());
  int position = start;
  for (std::size_t at = 0; at < q.size(); at += spec.q_dim()) {
    attend(spec, w.sinks, position++, &q[at], kv[spec.kv_from.value_or(layer)], &attended[at]);
  }
  if (spec.gated) {
    const Vector gate = linear(w.gate, input);
    for (std::size_t i = 0; i < gate.size(); ++i) attended[i] *= sigmoid(gate[i]);
  }
  return linear(w.out, attended, w.out_bias);
}

}  // namespace pd::reference

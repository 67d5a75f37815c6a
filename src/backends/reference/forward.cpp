#include "backends/reference/forward.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace pd::reference {
namespace {

// Sixteen running sums round less than one, and let the compiler overlap them.
float dot(const float* a, const float* b, int size) {
  std::array<float, 16> sums{};
  int i = 0;
  for (; i + 16 <= size; i += 16) {
    for (int j = 0; j < 16; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < size; ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

// weight * x + bias
Vector linear(const Matrix& weight, const Vector& x, const Vector& bias = {}) {
  const std::size_t tokens = x.size() / weight.cols;
  Vector y(tokens * weight.rows);
  Vector row(weight.cols);
  for (int i = 0; i < weight.rows; ++i) {
    weight.read_row(i, row.data());
    for (std::size_t t = 0; t < tokens; ++t) {
      y[t * weight.rows + i] =
          dot(row.data(), &x[t * weight.cols], weight.cols) + (bias.empty() ? 0 : bias[i]);
    }
  }
  return y;
}

// Scales each run of weight.size() numbers to a root mean square of 1, then by `weight`.
Vector rms_norm(Vector x, const Vector& weight, float eps) {
  const int size = static_cast<int>(weight.size());
  for (float* run = x.data(); run < x.data() + x.size(); run += size) {
    const float scale = 1 / std::sqrt(dot(run, run, size) / size + eps);
    for (int i = 0; i < size; ++i) run[i] = run[i] * scale * weight[i];
  }
  return x;
}

void rotate(float* heads, int count, const ModelSpec& spec, int position) {
  const int half = spec.head_dim / 2;
  Vector angles(spec.head_dim);
  spec.rope.angles(position, angles);
  for (float* head = heads; head < heads + count * spec.head_dim; head += spec.head_dim) {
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

void softmax(Vector& x) {
  const float largest = std::ranges::max(x);
  float sum = 0;
  for (float& value : x) sum += value = std::exp(value - largest);
  for (float& value : x) value /= sum;
}

// Each query head takes a weighted mean of the values at the `visible` positions.
void attend(const float* q, const LayerKv& kv, const ModelSpec& spec, Range visible, float* out) {
  const int dim = spec.head_dim;
  for (int head = 0; head < spec.heads; ++head) {
    const auto offset = [&](int t) {
      return static_cast<std::size_t>(visible.begin + t) * spec.kv_dim() +
             head / spec.group() * dim;
    };
    Vector scores(visible.size());
    for (int t = 0; t < visible.size(); ++t) {
      scores[t] =
          dot(&q[head * dim], &kv.keys[offset(t)], dim) / std::sqrt(static_cast<float>(dim));
    }
    softmax(scores);
    for (int t = 0; t < visible.size(); ++t) {
      for (int i = 0; i < dim; ++i) out[head * dim + i] += scores[t] * kv.values[offset(t) + i];
    }
  }
}

void add(Vector& x, const Vector& y) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] += y[i];
}

}  // namespace

Vector embed(const Model& model, const std::vector<Token>& tokens) {
  Vector x(tokens.size() * model.spec.hidden);
  for (std::size_t t = 0; t < tokens.size(); ++t) {
    model.embedding.read_row(tokens[t], &x[t * model.spec.hidden]);
  }
  return x;
}

void run_layer(const Model& model, int layer, Vector& x, LayerKv& kv) {
  const ModelSpec& spec = model.spec;
  const LayerWeights& w = model.layers[layer];
  const int start = static_cast<int>(kv.keys.size() / spec.kv_dim());
  const int tokens = static_cast<int>(x.size() / spec.hidden);

  // Queries, keys and values. RoPE belongs here, in every layer: the next layer's keys and values
  // depend on this one's attention, so they cannot be given positions afterwards.
  Vector normed = rms_norm(x, w.attention_norm, spec.norm_eps);
  Vector q = linear(w.q, normed, w.q_bias);
  Vector k = linear(w.k, normed, w.k_bias);
  const Vector v = linear(w.v, normed, w.v_bias);
  if (spec.qk_norm) {
    q = rms_norm(q, w.q_norm, spec.norm_eps);
    k = rms_norm(k, w.k_norm, spec.norm_eps);
  }
  for (int t = 0; t < tokens; ++t) {
    rotate(&q[t * spec.q_dim()], spec.heads, spec, start + t);
    rotate(&k[t * spec.kv_dim()], spec.kv_heads, spec, start + t);
  }
  kv.keys.insert(kv.keys.end(), k.begin(), k.end());
  kv.values.insert(kv.values.end(), v.begin(), v.end());

  // Attention.
  Vector attended(q.size());
  for (int t = 0; t < tokens; ++t) {
    const Range visible = {spec.first_visible(layer, start + t), start + t + 1};
    attend(&q[t * spec.q_dim()], kv, spec, visible, &attended[t * spec.q_dim()]);
  }
  add(x, linear(w.out, attended));

  // The MLP: down(silu(gate(x)) * up(x)).
  normed = rms_norm(x, w.mlp_norm, spec.norm_eps);
  const Vector gate = linear(w.gate, normed);
  Vector up = linear(w.up, normed);
  for (std::size_t i = 0; i < up.size(); ++i) up[i] *= gate[i] / (1 + std::exp(-gate[i]));
  add(x, linear(w.down, up));
}

Vector logits(const Model& model, const Vector& x) {
  return linear(model.head, rms_norm(x, model.final_norm, model.spec.norm_eps));
}

}  // namespace pd::reference

#include "backends/reference/recurrent.h"

#include <algorithm>
#include <cmath>

namespace pd::reference {
namespace {

// It uses the start of `state`.
Vector convolve(const ConvSpec& spec, const ConvWeights& w, const Vector& input,
                std::span<float> state) {
  const std::size_t channels = spec.channels;
  Vector all(state.data(), state.data() + spec.state_size());
  all.insert(all.end(), input.begin(), input.end());
  Vector result(input.size());
  for (std::size_t at = 0; at < result.size(); ++at) {
    result[at] = w.bias[at % channels];
    for (int tap = 0; tap < spec.taps; ++tap) {
      result[at] += w.weights[tap * channels + at % channels] * all[at + tap * channels];
    }
  }
  std::copy_n(&all[input.size()], spec.state_size(), state.begin());
  return result;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Scales each run of `size` numbers to a length of 1.
Vector unit(Vector x, int size) {
  for (float* run = x.data(); run < x.data() + x.size(); run += size) {
    const float factor = 1 / std::sqrt(dot(run, run, size) + LinearAttentionSpec::kUnitEps);
    for (int i = 0; i < size; ++i) run[i] *= factor;
  }
  return x;
}

// A head's S, of [key_dim][value_dim].
struct Memory {
  std::span<float> numbers;
  std::size_t value_dim = 0;

  void decay(float factor) const {
    for (float& number : numbers) number *= factor;
  }
  // S' key
  Vector recall(const float* key) const {
    Vector value(value_dim);
    for (std::size_t at = 0; at < numbers.size(); at += value_dim, ++key) {
      for (std::size_t i = 0; i < value_dim; ++i) value[i] += *key * numbers[at + i];
    }
    return value;
  }
  // S += key value'
  void store(const float* key, const Vector& value) const {
    for (std::size_t at = 0; at < numbers.size(); at += value_dim, ++key) {
      for (std::size_t i = 0; i < value_dim; ++i) numbers[at + i] += *key * value[i];
    }
  }
};

}  // namespace

Vector short_conv(const ShortConvSpec& spec, const RecurrentWeights& w, const Vector& input,
                  std::span<float> state) {
  Vector product = linear(w.k, input);
  multiply(product, linear(w.v, input));
  Vector result = convolve(spec.conv, w.conv, product, state);
  multiply(result, linear(w.gate, input));
  return linear(w.out, result);
}

Vector linear_attention(const LinearAttentionSpec& spec, const RecurrentWeights& w,
                        const Vector& input, std::span<float> state) {
  const bool delta = spec.rule == LinearAttentionSpec::Rule::kDelta;
  const ConvSpec conv = spec.conv();
  const std::size_t tokens = input.size() / w.q.cols;
  const Vector projected =
      join(join(linear(w.q, input), linear(w.k, input), tokens), linear(w.v, input), tokens);
  const Vector mixed = silu(convolve(conv, w.conv, projected, state));
  Vector q = columns(mixed, conv.channels, 0, spec.k_dim());
  Vector k = columns(mixed, conv.channels, spec.k_dim(), spec.k_dim());
  const Vector v = columns(mixed, conv.channels, 2 * spec.k_dim(), spec.v_dim());
  if (delta) {
    q = unit(q, spec.key_dim);
    scale(q, 1 / std::sqrt(static_cast<float>(spec.key_dim)));
    k = unit(k, spec.key_dim);
  }
  const Vector steps = linear(w.step, input, w.step_bias);
  const Vector strengths = delta ? linear(w.strength, input) : Vector();

  const std::size_t dim = spec.value_dim;
  const std::size_t each = spec.key_dim * dim;
  Vector y;
  for (std::size_t at = 0; at < steps.size(); ++at) {  // [tokens][heads]
    const auto head = static_cast<int>(at % spec.heads);
    const std::size_t key = (at / spec.heads * spec.key_heads + spec.key_head(head)) * spec.key_dim;
    const Memory memory = {state.subspan(conv.state_size() + head * each, each), dim};
    const float dt = softplus(steps[at]);
    memory.decay(std::exp(w.rate[head] * dt));
    Vector written = delta ? memory.recall(&k[key]) : Vector(dim);
    const float strength = delta ? sigmoid(strengths[at]) : dt;
    for (std::size_t i = 0; i < dim; ++i) written[i] = strength * (v[at * dim + i] - written[i]);
    memory.store(&k[key], written);
    const Vector read = memory.recall(&q[key]);
    for (std::size_t i = 0; i < dim; ++i) {
      y.push_back(delta ? read[i] : read[i] + w.skip[head] * v[at * dim + i]);
    }
  }

  const Vector gate = silu(linear(w.gate, input));
  if (!delta) multiply(y, gate);
  y = rms(y, spec.norm_size, spec.norm_eps);
  for (std::size_t i = 0; i < y.size(); ++i) y[i] *= w.norm[i % w.norm.size()];
  if (delta) multiply(y, gate);
  return linear(w.out, y);
}

}  // namespace pd::reference

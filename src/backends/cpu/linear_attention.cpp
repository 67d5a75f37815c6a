#include "backends/cpu/linear_attention.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace pd::cpu {
namespace {

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

// Far below fp32's rounding it is 0, since subnormal numbers in S would be slow.
float decay_of(float exponent) { return exponent < -40 ? 0 : std::exp(exponent); }

}  // namespace

void LinearAttentionMixer::run(const LinearAttentionSpec& spec, int layer, bool outputs_only,
                               Projector::Output out) {
  project(spec, layer);
  convolve(spec, layer);
  recur(spec, layer);
  if (outputs_only) batch_.keep_output_rows({&v_, &gate_});
  if (batch_.rows.empty()) return;
  gate_and_norm(spec, layer);
  batch_.projector.project({gate_.data(), batch_.size()},
                           batch_.weights->layer(layer).recurrent.out, out);
}

void LinearAttentionMixer::project(const LinearAttentionSpec& spec, int layer) {
  const Weights::Recurrent& w = batch_.weights->layer(layer).recurrent;
  Projector& projector = batch_.projector;
  const int input = projector.add_input(batch_.normed(batch_.model.layers[layer].mixer_norm));
  const auto add = [&](const Weight& weight, Activations& result) {
    projector.add(input, weight, {result.reshape(batch_.size(), weight.matrix.rows)});
  };
  add(w.gate, gate_);
  add(w.v, v_);
  add(w.q, q_);
  add(w.k, k_);
  add(w.step, step_);
  if (spec.is_delta()) add(w.strength, strength_);
  projector.run();
}

// A task takes whole heads of q or k, so that it can also scale them, or some channels of v.
void LinearAttentionMixer::convolve(const LinearAttentionSpec& spec, int layer) {
  const ConvWeights& w = batch_.model.layers[layer].recurrent.conv;
  const int dim = spec.key_dim;
  const int each = kConvChannels / dim * dim;
  const int key_parts = ceil_div(spec.k_dim(), each);
  const auto run_part = [&](const Segment& segment, int row, int part) {
    const int which = std::min(part / key_parts, 2);
    const Activations& values = *std::array{&q_, &k_, &v_}[which];
    const int width = which < 2 ? spec.k_dim() : spec.v_dim();
    const int first = (part - which * key_parts) * each;
    const int size = std::min(each, width - first);
    const int channel = which * spec.k_dim() + first;
    const int tokens = segment.positions.size();
    segment.for_each_run(layer, [&](Range rows, float* state, const float* before) {
      copy_channels(spec.conv(), {channel, channel + size}, before, state);
      batch_.kernels.convolve({.spec = spec.conv(),
                               .size = size,
                               .weights = &w.weights[channel],
                               .bias = &w.bias[channel],
                               .state = state + channel,
                               .tokens = rows.size(),
                               .stride = static_cast<std::size_t>(width),
                               .values = values.row(rows.begin) + first});
    });
    if (!spec.is_delta() || which == 2) return;

    // A length of 1 is an rms of 1 / sqrt(dim), and a query is divided by that root again.
    std::array<float, LinearAttentionSpec::kMaxDim> factors;
    std::fill_n(factors.begin(), dim, which == 0 ? 1.0 / dim : 1 / std::sqrt(dim));
    for (int token = 0; token < tokens; ++token) {
      float* heads = values.row(row + token) + first;
      for (float* head = heads; head < heads + size; head += dim) {
        batch_.kernels.rms_norm(head, factors.data(), dim, LinearAttentionSpec::kUnitEps / dim,
                                head);
      }
    }
  };
  batch_.for_each_segment(2 * key_parts + ceil_div(spec.v_dim(), each), run_part);
}

void LinearAttentionMixer::recur(const LinearAttentionSpec& spec, int layer) {
  const RecurrentWeights& w = batch_.model.layers[layer].recurrent;
  const bool delta = spec.is_delta();
  head_decays_.reshape(spec.heads, batch_.size());
  head_strengths_.reshape(spec.heads, batch_.size());
  batch_.for_each_segment(spec.heads, [&](const Segment& segment, int row, int head) {
    const int tokens = segment.positions.size();
    float* decays = head_decays_.row(head) + row;
    float* strengths = head_strengths_.row(head) + row;
    for (int token = 0; token < tokens; ++token) {
      const float dt = softplus(step_.row(row + token)[head] + w.step_bias[head]);
      decays[token] = decay_of(w.rate[head] * dt);
      strengths[token] = delta ? sigmoid(strength_.row(row + token)[head]) : dt;
    }
    const int key = spec.key_head(head) * spec.key_dim;
    const std::size_t value = static_cast<std::size_t>(head) * spec.value_dim;
    const std::size_t at = spec.conv().state_size() + value * spec.key_dim;
    segment.for_each_run(layer, [&](Range rows, float* state, const float* before) {
      if (before) std::copy_n(before + at, spec.key_dim * spec.value_dim, state + at);
      batch_.kernels.recur({.delta = delta,
                            .skip = delta ? 0 : w.skip[head],
                            .key_dim = spec.key_dim,
                            .value_dim = spec.value_dim,
                            .state = state + at,
                            .tokens = rows.size(),
                            .decays = head_decays_.row(head) + rows.begin,
                            .strengths = head_strengths_.row(head) + rows.begin,
                            .queries = q_.row(rows.begin) + key,
                            .keys = k_.row(rows.begin) + key,
                            .key_stride = static_cast<std::size_t>(spec.k_dim()),
                            .values = v_.row(rows.begin) + value,
                            .value_stride = static_cast<std::size_t>(spec.v_dim())});
    });
  });
}

void LinearAttentionMixer::gate_and_norm(const LinearAttentionSpec& spec, int layer) {
  const std::vector<float>& weights = batch_.model.layers[layer].recurrent.norm;
  const Kernels& kernels = batch_.kernels;
  const auto norm = [&](float* x) {
    for (int at = 0; at < spec.v_dim(); at += spec.norm_size) {
      kernels.rms_norm(x + at, &weights[at], spec.norm_size, spec.norm_eps, x + at);
    }
  };
  batch_.for_each_row([&](int row) {
    if (spec.is_delta()) norm(v_.row(row));
    kernels.activate(Activation::kSilu, gate_.row(row), v_.row(row), spec.v_dim());
    if (!spec.is_delta()) norm(gate_.row(row));
  });
}

}  // namespace pd::cpu

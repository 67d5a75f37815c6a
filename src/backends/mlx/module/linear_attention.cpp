#include "backends/mlx/module/linear_attention.h"

#include <cmath>

namespace pd::mlx {
namespace {

std::vector<Matrix> recurrent_inputs(const RecurrentWeights& w) {
  std::vector<Matrix> all = {w.q, w.k, w.v, w.gate, w.step};
  if (w.strength.rows > 0) all.push_back(w.strength);
  return all;
}

// Brings runs of `size` numbers to this length.
Norm to_length(float length, int size) {
  const auto count = static_cast<float>(size);
  return {upload(std::vector(size, length / std::sqrt(count))),
          LinearAttentionSpec::kUnitEps / count};
}

}  // namespace

LinearAttention::LinearAttention(int layer, const LinearAttentionSpec& spec,
                                 const RecurrentWeights& w, Loading& loading)
    : layer_(layer),
      spec_(spec),
      unbounded_(loading.has_output_norms(layer)),
      in_(recurrent_inputs(w), loading.inner(), loading.pool),
      convolve_(spec.conv(), w.conv, /*then_silu=*/true),
      recur_(delta()),
      out_({w.out}, loading.inner(), loading.pool),
      step_bias_(upload(w.step_bias)),
      rate_(upload(w.rate)),
      norm_weight_(upload(w.norm)),
      step_(fuse([](const mx::array& step, const mx::array& bias) {
        return mx::logaddexp(step + bias, mx::array(0.0F));
      })),
      gating_(loading.shared_gating(Activation::kSilu, mx::float32)),
      add_skip_(fuse([](const Operands& in) { return in[0] + in[1] * in[2]; })) {
  if (delta()) {
    q_unit_ = to_length(1 / std::sqrt(static_cast<float>(spec.key_dim)), spec.key_dim);
    k_unit_ = to_length(1, spec.key_dim);
  } else {
    skip_ = as_heads(mx::expand_dims(upload(w.skip), 0), spec.heads);
  }
}

mx::array LinearAttention::as_heads(const mx::array& x, int heads) const {
  const int sharing = heads / spec_.key_heads;
  return spec_.tiled ? mx::unflatten(x, 1, {sharing, spec_.key_heads, -1})
                     : mx::unflatten(x, 1, {spec_.key_heads, sharing, -1});
}

mx::array LinearAttention::mix(const mx::array& qkv, const mx::array& log_decay,
                               const mx::array& strength, const Segment& segment) const {
  Snapshots<State>& states = (*segment.states)[layer_];
  const auto [mixed, conv_state] = convolve_(qkv, states);
  const std::vector<mx::array> each = mx::split(mixed, {spec_.k_dim(), 2 * spec_.k_dim()}, 1);
  const auto key_heads = [&](const mx::array& x, const std::optional<Norm>& unit) {
    const mx::array heads = as_heads(x, spec_.key_heads);
    return unit ? (*unit)(heads) : heads;
  };
  const mx::array v = as_heads(each[2], spec_.heads);

  const mx::Shape shape = {v.shape(1), v.shape(2), spec_.key_dim, spec_.value_dim};
  const auto matrices = [&](const mx::array& flat) {
    const int end = flat.shape(0);
    return mx::reshape(part(flat, 0, {end - spec_.key_dim * spec_.v_dim(), end}), shape);
  };
  mx::array memory = states.empty() ? mx::zeros(shape) : matrices(states.newest().back());
  const mx::array y = recur_({key_heads(each[0], q_unit_), key_heads(each[1], k_unit_), v,
                              as_heads(log_decay, spec_.heads), as_heads(strength, spec_.heads)},
                             memory);
  states.add(segment.positions().end, {conv_state, mx::flatten(memory)});
  return mx::flatten(skip_ ? add_skip_({y, *skip_, v}) : y, 1, 3);
}

mx::array LinearAttention::rms(const mx::array& y) const {
  const Norm plain = {std::nullopt, spec_.norm_eps};
  return mx::reshape(plain(mx::reshape(y, {-1, spec_.norm_size})), y.shape());
}

mx::array LinearAttention::operator()(const mx::array& x, std::span<const Segment> segments) const {
  const mx::array in = mx::astype(in_(x), mx::float32);
  int used = 0;
  const auto next = [&](int width) {
    used += width;
    return part(in, 1, {used - width, used});
  };
  const mx::array qkv = next(spec_.conv().channels);
  const mx::array gate = next(spec_.v_dim());
  const mx::array dt = step_(next(spec_.heads), step_bias_);
  const mx::array log_decay = rate_ * dt;
  const mx::array strength = delta() ? mx::sigmoid(next(spec_.heads)) : dt;

  const mx::array y = map_runs(segments, [&](const Segment& segment) {
    const Range rows = segment.rows;
    return mix(part(qkv, 0, rows), part(log_decay, 0, rows), part(strength, 0, rows), segment);
  });
  const mx::array result = (delta() ? gating_(gate, rms(y)) : rms(gating_(gate, y))) * norm_weight_;
  return unbounded_ ? out_.unbounded(result) : out_(result);
}

}  // namespace pd::mlx

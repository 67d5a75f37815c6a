#include "backends/coreml/graph/mixers.h"

namespace pd::coreml {
namespace {

// The driver negates the first half of the sines, and folds RoPE's scale into both tables.
Variable rotate(Parts& ops, const ModelSpec& model, int rope, const Variable& x) {
  const int dim = model.ropes[rope].dim();
  if (dim == 0) return x;
  const Shape table = {1, 1, dim, ops.layout.chunk};
  const Variable swapped =
      ops.concat({ops.slice(x, 2, {dim / 2, dim}), ops.slice(x, 2, {0, dim / 2})}, 2);
  const Variable turning = ops.slice(x, 2, {0, dim});
  const Variable along = ops.mul(turning, ops.input(feature::cos(rope), table));
  const Variable turned = ops.add(along, ops.mul(swapped, ops.input(feature::sin(rope), table)));
  const int size = x.type.shape[2];
  return dim == size ? turned : ops.concat({turned, ops.slice(x, 2, {dim, size})}, 2);
}

// All query heads of one KV head, which is broadcast over them. Keys lie along the last axis.
Variable attend_group(Parts& ops, const std::string& mask, const Variable& q, const Variable& keys,
                      const Variable& values) {
  const Variable scores = ops.matmul(q, true, keys, false);
  ops.watch_scores(scores, {1, 3});
  const Shape shape = {1, 1, ops.layout.chunk, keys.type.shape[3]};
  return ops.matmul(values, false, ops.softmax(ops.add(scores, ops.input(mask, shape)), 3), true);
}

// One query head. Keys lie along the channels, as Apple advises for the Neural Engine.
Variable attend_head(Parts& ops, const std::string& mask, const Variable& q, const Variable& keys,
                     const Variable& values) {
  const int count = keys.type.shape[3];
  const Variable scores = ops.to_channels(ops.matmul(keys, true, q, false));
  ops.watch_scores(scores, {1});
  const Variable shares = ops.softmax(ops.add(scores, ops.input(mask, scores.type.shape)), 1);
  return ops.matmul(values, false, ops.to_heads(shares, count), false);
}

Variable attend(Parts& ops, const AttentionSpec& spec, const Variable& q, const Variable& k,
                const Variable& v) {
  const Layout& layout = ops.layout;
  const int window = layout.window(spec);
  const Shape past = {1, spec.kv_heads, spec.head_dim, layout.columns(ops.past, window)};
  const Variable keys = ops.concat({ops.input(feature::past("k", ops.layer()), past), k}, 3);
  const Variable values = ops.concat({ops.input(feature::past("v", ops.layer()), past), v}, 3);
  const int together = layout.head_by_head() ? 1 : spec.group();
  std::vector<Variable> parts;
  for (int kv_head = 0; kv_head < spec.kv_heads; ++kv_head) {
    const Variable its_keys = ops.slice(keys, 1, {kv_head, kv_head + 1});
    const Variable its_values = ops.slice(values, 1, {kv_head, kv_head + 1});
    for (int head = kv_head * spec.group(); head < (kv_head + 1) * spec.group(); head += together) {
      parts.push_back((layout.head_by_head() ? attend_head : attend_group)(
          ops, feature::mask(window), ops.slice(q, 1, {head, head + together}), its_keys,
          its_values));
    }
  }
  return ops.to_channels(ops.concat(parts, 1));
}

}  // namespace

Variable mix(Parts& ops, const ModelSpec& model, const AttentionSpec& spec,
             const AttentionWeights& w, const Variable& x) {
  const auto heads = [&](const Matrix& matrix, const char* name, const std::vector<float>& bias) {
    return ops.to_heads(ops.linear(x, ops.weight(matrix, name), bias), spec.head_dim);
  };
  const Variable raw_keys = heads(w.k, "key projection", w.k_bias);
  Variable k = spec.qk_norm ? ops.norm(raw_keys, 2, model.norm_eps, w.k_norm) : ops.watch(raw_keys);
  k = ops.output(rotate(ops, model, spec.rope, k), feature::fresh("k", ops.layer()));
  Variable v = spec.v_from_k ? raw_keys : heads(w.v, "value projection", w.v_bias);
  if (spec.v_norm) v = ops.norm(v, 2, model.norm_eps);
  v = ops.output(v, feature::fresh("v", ops.layer()));
  if (ops.is_last()) return x;

  // Scaled before the product, which might otherwise overflow.
  Variable q = heads(w.q, "query projection", w.q_bias);
  q = spec.qk_norm ? ops.norm(q, 2, model.norm_eps, w.q_norm, spec.scale())
                   : ops.times(ops.watch(q), spec.scale());
  if (spec.query_growth.gain != 0)
    q = ops.mul(q, ops.input(feature::growth(ops.layer()), {1, 1, 1, ops.layout.chunk}));
  Variable y = attend(ops, spec, rotate(ops, model, spec.rope, q), k, v);
  y = spec.gated ? ops.mul(y, ops.sigmoid(ops.linear(x, ops.weight(w.gate, "gate")), kBranchScale))
                 : ops.times(y, kBranchScale);
  return ops.linear(y, ops.weight(w.out, "output projection"));
}

}  // namespace pd::coreml

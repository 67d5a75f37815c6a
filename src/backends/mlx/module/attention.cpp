#include "backends/mlx/module/attention.h"

#include <vector>

namespace pd::mlx {
namespace {

std::vector<Matrix> input_matrices(const AttentionSpec& spec, const AttentionWeights& w) {
  if (spec.kv_from) return {w.q};
  if (spec.v_from_k && !spec.qkv_bias) return {w.q, w.k};
  return {w.q, w.k, w.v};
}

// MLX's fused attention works in f32 inside. Where it has none, as on the CPU, it would round the
// scores to 16 bits, or overflow, unless it is given f32. This follows its has_fused_kernel.
mx::Dtype attention_type(const AttentionSpec& spec, int queries, mx::Dtype inner) {
  const bool usual = spec.head_dim == 64 || spec.head_dim == 96 || spec.head_dim == 128;
  const bool fused =
      queries > 8 ? usual : (usual || spec.head_dim == 256) && queries * spec.group() <= 32;
  return fused && mx::default_device() == mx::Device::gpu ? inner : mx::float32;
}

// [queries, keys]: whether the query sees the key, in a layer with a window.
mx::array window_mask(Range queries, Range keys, int window) {
  const mx::array query = mx::expand_dims(mx::arange(queries.begin, queries.end), 1);
  const mx::array behind = query - mx::arange(keys.begin, keys.end);
  return mx::logical_and(behind >= 0, behind < window);
}

}  // namespace

Attention::Attention(int layer, const AttentionWeights& w, Loading& loading)
    : layer_(layer),
      spec_(loading.spec.attention(layer)),
      inner_(dtype_of(loading.inner())),
      unbounded_(loading.has_output_norms(layer)),
      qkv_(input_matrices(spec_, w), loading.inner(), loading.pool),
      out_({w.out}, loading.inner(), loading.pool),
      rotate_(loading.spec.ropes[spec_.rope], spec_.head_dim) {
  const DType inner = loading.inner();
  const float eps = loading.spec.norm_eps;
  if (spec_.gated) gate_ = Linear({w.gate}, inner, loading.pool);
  if (spec_.qkv_bias) {
    qkv_bias_ = upload(w.q_bias, inner);
    if (!spec_.kv_from) {
      qkv_bias_ = mx::concatenate({*qkv_bias_, upload(w.k_bias, inner), upload(w.v_bias, inner)});
    }
  }
  if (spec_.out_bias) out_bias_ = upload(w.out_bias);
  if (spec_.sinks) sinks_ = upload(w.sinks);
  if (spec_.qk_norm) q_norm_ = Norm{upload(w.q_norm, inner), eps};
  if (spec_.qk_norm && !spec_.kv_from) k_norm_ = Norm{upload(w.k_norm, inner), eps};
  if (spec_.v_norm) v_norm_ = Norm{std::nullopt, eps};
}

mx::array Attention::grow(const mx::array& queries, Range positions) const {
  const QueryGrowth& growth = spec_.query_growth;
  if (growth.at(positions.end - 1) == 1) return queries;
  std::vector<float> factors(positions.size());
  for (int i = 0; i < positions.size(); ++i) factors[i] = growth.at(positions.begin + i);
  return queries * mx::expand_dims(upload(factors), 1);
}

mx::array Attention::attend(const mx::array& qkv, const Segment& segment) const {
  const int rows = segment.rows.size();
  const mx::Dtype type = attention_type(spec_, rows, inner_);
  // [1, heads, rows, head_dim]: the query heads, then any of the keys and of the values.
  const mx::array heads =
      mx::swapaxes(mx::reshape(part(qkv, 0, segment.rows), {1, rows, -1, spec_.head_dim}), 1, 2);
  const auto prepare = [&](Range which, const std::optional<Norm>& norm) {
    const mx::array own = mx::astype(part(heads, 1, which), type);
    return rotate_(norm ? (*norm)(own) : own, segment.start);
  };

  KvCache& kv = (*segment.kv)[spec_.kv_from.value_or(layer_)];
  if (!spec_.kv_from) {
    const mx::array k = prepare({spec_.heads, spec_.heads + spec_.kv_heads}, k_norm_);
    // The last heads, which are the keys' own if one product serves both.
    const mx::array v = part(heads, 1, {heads.shape(1) - spec_.kv_heads, heads.shape(1)});
    kv.write(segment.start, {mx::astype(k, inner_), v_norm_ ? (*v_norm_)(v) : v});
  }

  const Range queries = segment.positions();
  const Range visible = {spec_.first_visible(queries.begin), queries.end};
  std::optional<mx::array> mask;
  if (spec_.first_visible(queries.end - 1) > visible.begin) {
    mask = window_mask(queries, visible, spec_.window);
  }
  const mx::array q = grow(prepare({0, spec_.heads}, q_norm_), queries);
  const mx::array attended = mx::fast::scaled_dot_product_attention(
      mx::astype(q, type), kv.keys(visible), kv.values(visible), spec_.scale(),
      mask || rows == 1 ? "" : "causal", mask,
      sinks_ ? std::optional(mx::astype(*sinks_, type)) : std::nullopt);
  return mx::reshape(mx::swapaxes(mx::astype(attended, inner_), 1, 2), {rows, spec_.q_dim()});
}

mx::array Attention::operator()(const mx::array& x, std::span<const Segment> segments) const {
  const mx::array qkv = mx::astype(qkv_(x, qkv_bias_), inner_);
  mx::array attended =
      map_segments(segments, [&](const Segment& segment) { return attend(qkv, segment); });
  if (gate_) attended = attended * mx::sigmoid(mx::astype((*gate_)(x), mx::float32));
  const mx::array result = unbounded_ ? out_.unbounded(attended) : out_(attended);
  return out_bias_ ? result + *out_bias_ : result;
}

}  // namespace pd::mlx

#include "backends/mlx/module/latent_attention.h"

#include <algorithm>
#include <limits>

namespace pd::mlx {
namespace {

// MLX has no fused attention for rows this wide, so the scores take memory. Only so many tokens
// have theirs in one array.
constexpr int kTokensAtOnce = 64;

std::vector<Matrix> latent_inputs(const LatentAttentionSpec& spec,
                                  const LatentAttentionWeights& w) {
  if (spec.q_rank > 0) return {w.latent, w.k_rope, w.q_down};
  return {w.latent, w.k_rope, w.q_plain, w.q_rope};
}

}  // namespace

LatentAttention::LatentAttention(int layer, const LatentAttentionSpec& spec,
                                 const LatentAttentionWeights& w, Loading& loading)
    : layer_(layer),
      spec_(spec),
      unbounded_(loading.has_output_norms(layer)),
      in_(latent_inputs(spec, w), loading.inner(), loading.pool),
      latent_norm_(loading.norm(w.latent_norm)),
      rotate_(loading.spec.ropes[spec.rope], spec.rope_dim),
      k_up_(w.k_up, loading.inner(), loading.pool, spec.heads),
      v_up_(w.v_up, loading.inner(), loading.pool, spec.heads),
      out_({w.out}, loading.inner(), loading.pool) {
  if (spec.q_rank == 0) return;
  low_rank_ =
      LowRank{loading.norm(w.q_norm), Linear({w.q_plain, w.q_rope}, loading.inner(), loading.pool)};
}

mx::array LatentAttention::by_head(const Linear& matrices, const mx::array& x) const {
  const int rows = x.shape(0);
  const Picks picks = {mx::repeat(mx::arange(spec_.heads, mx::uint32), rows), spec_.heads,
                       /*sorted=*/rows > 1};
  const mx::array product = matrices.multiply(mx::flatten(mx::swapaxes(x, 0, 1), 0, 1), &picks);
  return mx::swapaxes(mx::unflatten(product, 0, {spec_.heads, rows}), 0, 1);
}

mx::array LatentAttention::turn(const mx::array& heads, int start) const {
  const mx::array turned = rotate_(mx::expand_dims(mx::swapaxes(heads, 0, 1), 0), start);
  return mx::swapaxes(mx::squeeze(turned, 0), 0, 1);
}

// All the heads are rows of one product, so that the cache is read once for them.
mx::array LatentAttention::attend(const mx::array& queries, const Segment& segment) const {
  const Range positions = segment.positions();
  const mx::array held = (*segment.kv)[layer_].keys({0, positions.end});
  const mx::array cached = mx::astype(mx::flatten(held, 0, 2), mx::float32);
  std::vector<mx::array> means;
  for (int first = 0; first < positions.size(); first += kTokensAtOnce) {
    const Range rows = {first, std::min(first + kTokensAtOnce, positions.size())};
    const int end = segment.start + rows.end;
    const mx::array seen = part(cached, 0, {0, end});
    mx::array scores = mx::matmul(part(queries, 0, rows), mx::transpose(seen));
    if (rows.size() > 1) {
      const mx::array asking = mx::reshape(mx::arange(end - rows.size(), end), {-1, 1, 1});
      scores = mx::where(mx::arange(end) <= asking, scores,
                         mx::array(std::numeric_limits<float>::lowest()));
    }
    means.push_back(mx::matmul(mx::softmax(scores, 2), part(seen, 1, {0, spec_.latent})));
  }
  return mx::concatenate(std::move(means), 0);
}

mx::array LatentAttention::operator()(const mx::array& x, std::span<const Segment> segments) const {
  const auto in = mx::split(mx::astype(in_(x), mx::float32), {spec_.latent, spec_.row_dim()}, 1);
  const mx::array latents = latent_norm_(in[0]);
  const mx::array k_rope = mx::expand_dims(in[1], 1);
  const mx::array asking =
      low_rank_ ? mx::astype(low_rank_->up(low_rank_->norm(in[2])), mx::float32) : in[2];
  const auto halves = mx::split(asking, mx::Shape{spec_.heads * spec_.plain_dim}, 1);
  const mx::array q_latent = by_head(k_up_, mx::unflatten(halves[0], 1, {spec_.heads, -1}));
  const mx::array q_rope = mx::unflatten(halves[1], 1, {spec_.heads, -1});

  const mx::array means = map_segments(segments, [&](const Segment& segment) {
    const auto joined = [&](const mx::array& latent, const mx::array& rope) {
      return mx::concatenate(
          {part(latent, 0, segment.rows), turn(part(rope, 0, segment.rows), segment.start)}, 2);
    };
    const mx::array fresh = joined(mx::expand_dims(latents, 1), k_rope);
    (*segment.kv)[layer_].write(segment.start, {mx::reshape(fresh, {1, 1, -1, spec_.row_dim()})});
    return attend(joined(q_latent, q_rope) * spec_.score_scale, segment);
  });
  const mx::array results = mx::flatten(by_head(v_up_, means), 1, 2);
  return unbounded_ ? out_.unbounded(results) : out_(results);
}

}  // namespace pd::mlx

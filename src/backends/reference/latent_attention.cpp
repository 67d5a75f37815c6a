#include "backends/reference/latent_attention.h"

namespace pd::reference {
namespace {

// One head's weighted mean of the latents, for each of its `queries`.
Vector mean_latents(const LatentAttentionSpec& spec, int start, const Vector& queries,
                    const Vector& rows) {
  const std::size_t width = spec.row_dim();
  const std::size_t tokens = queries.size() / width;
  Vector means(tokens * spec.latent);
  for (std::size_t token = 0; token < tokens; ++token) {
    Vector scores(start + token + 1);
    for (std::size_t t = 0; t < scores.size(); ++t) {
      scores[t] = dot(&queries[token * width], &rows[t * width], spec.row_dim()) * spec.score_scale;
    }
    softmax(scores);
    float* mean = &means[token * spec.latent];
    for (std::size_t t = 0; t < scores.size(); ++t) {
      for (int i = 0; i < spec.latent; ++i) mean[i] += scores[t] * rows[t * width + i];
    }
  }
  return means;
}

}  // namespace

Vector latent_attention(const LatentAttentionSpec& spec, const LatentAttentionWeights& w,
                        const Rope& rope, float eps, int start, const Vector& input, LayerKv& kv) {
  const std::size_t tokens = input.size() / w.latent.cols;
  Vector k_rope = linear(w.k_rope, input);
  rotate(k_rope, 1, spec.rope_dim, rope, start);
  const Vector fresh = join(rms_norm(linear(w.latent, input), w.latent_norm, eps), k_rope, tokens);
  const int half = spec.row_dim() / 2;
  for (const auto& [cached, first] : {std::pair(&kv.keys, 0), std::pair(&kv.values, half)}) {
    const Vector part = columns(fresh, spec.row_dim(), first, half);
    cached->insert(cached->end(), part.begin(), part.end());
  }
  const Vector rows = join(kv.keys, kv.values, start + tokens);

  const Vector asking = spec.q_rank > 0 ? rms_norm(linear(w.q_down, input), w.q_norm, eps) : input;
  const Vector q_plain = linear(w.q_plain, asking);
  Vector q_rope = linear(w.q_rope, asking);
  rotate(q_rope, spec.heads, spec.rope_dim, rope, start);
  Vector results;
  for (int head = 0; head < spec.heads; ++head) {
    const auto own = [&](const Vector& all, int dim) {
      return columns(all, spec.heads * dim, head * dim, dim);
    };
    const Vector queries = join(linear(w.k_up[head], own(q_plain, spec.plain_dim)),
                                own(q_rope, spec.rope_dim), tokens);
    results = join(results, linear(w.v_up[head], mean_latents(spec, start, queries, rows)), tokens);
  }
  return linear(w.out, results);
}

}  // namespace pd::reference

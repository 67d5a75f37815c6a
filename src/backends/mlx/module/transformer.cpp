#include "backends/mlx/module/transformer.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/overloaded.h"

namespace pd::mlx {
namespace {

// A tied head is the embedding, and a prediction head has its model's. Each is held once.
std::shared_ptr<const Linear> shared_table(const Matrix& matrix, DType type, ThreadPool& pool) {
  if (matrix.rows == 0) return nullptr;
  using Key = std::tuple<const void*, const void*, int, DType>;
  static auto& held = *new std::map<Key, std::weak_ptr<const Linear>>;
  std::erase_if(held, [](const auto& one) { return one.second.expired(); });
  auto& slot = held[{matrix.data, matrix.quantised, matrix.rows, type}];
  std::shared_ptr<const Linear> table = slot.lock();
  if (!table) slot = table = std::make_shared<Linear>(std::vector{matrix}, type, pool);
  return table;
}

}  // namespace

Transformer::Transformer(const Model& model, DType type, ThreadPool&& loaders)
    : spec_(model.spec),
      embedding_(shared_table(model.embedding, inner_type(type), loaders)),
      final_norm_{upload(model.final_norm), spec_.norm_eps},
      head_(shared_table(model.head, inner_type(type), loaders)),
      add_(fuse([](const mx::array& a, const mx::array& b) { return a + b; })) {
  Loading loading = {spec_, type, loaders};
  if (const auto& join = model.join) {
    join_.emplace(Join{loading.norm(join->embedding_norm), loading.norm(join->hidden_norm),
                       Linear({join->matrix}, loading.inner(), loaders)});
  }
  layers_.reserve(spec_.layer_count());
  for (int index = 0; index < spec_.layer_count(); ++index) {
    layers_.push_back(load_layer(model, index, loading));
  }
}

Transformer::Layer Transformer::load_layer(const Model& model, int index, Loading& loading) {
  const LayerSpec& spec = model.spec.layers[index];
  const LayerWeights& w = model.layers[index];
  Layer layer;
  const auto output_norm = [&](const std::vector<float>& weight) -> std::optional<Norm> {
    if (!spec.output_norm_eps) return std::nullopt;
    return Norm{upload(weight), *spec.output_norm_eps};
  };
  const auto mix = [&](Mixing::Kind kind) {
    layer.mixer.emplace(
        Mixing{loading.norm(w.mixer_norm), std::move(kind), output_norm(w.mixer_output_norm)});
  };
  const auto feed = [&](Feeding::Kind kind) {
    layer.feed_forward.emplace(Feeding{loading.norm(w.feed_forward_norm), std::move(kind),
                                       output_norm(w.feed_forward_output_norm)});
  };
  const Overloaded load = {
      [&](const AttentionSpec&) { mix(Attention(index, w.attention, loading)); },
      [&](const LatentAttentionSpec& kind) {
        mix(LatentAttention(index, kind, w.latent, loading));
      },
      [&](const LinearAttentionSpec& kind) {
        mix(LinearAttention(index, kind, w.recurrent, loading));
      },
      [&](const ShortConvSpec& kind) { mix(ShortConv(index, kind, w.recurrent, loading)); },
      [&](const MlpSpec& kind) {
        feed(Mlp(kind, {&w.mlp, 1}, /*unbounded=*/loading.has_output_norms(index), loading));
      },
      [&](const ExpertsSpec& kind) { feed(Experts(kind, w, loading)); },
      [](Absent) {}};
  std::visit(load, spec.mixer);
  std::visit(load, spec.feed_forward);
  if (model.spec.layer_input) layer.input.emplace(index, model, loading);
  if (spec.scaled) layer.scale = w.scale;
  return layer;
}

std::size_t Transformer::most_bytes(const Model& model, DType type) {
  std::size_t total = Linear::most_bytes(model.join ? model.join->matrix : model.embedding, type);
  if (!model.spec.tied_embeddings && !model.join) total += Linear::most_bytes(model.head, type);
  std::size_t most_expanded = 0;
  for (const LayerWeights& w : model.layers) {
    std::map<const Matrix*, DType> types = {{&w.experts.router, DType::kF32},
                                            {&w.mlp.down, Mlp::down_type(w.mlp.down, type)}};
    for (const MlpWeights& one : w.experts.each) {
      types[&one.down] = Mlp::down_type(w.experts.each.front().down, type);
    }
    std::size_t expanded = 0;
    for (const Matrix* matrix : w.matrices()) {
      total += Linear::most_bytes(*matrix, types.try_emplace(matrix, type).first->second);
      expanded += Linear::expanded_bytes(*matrix);
    }
    most_expanded = std::max(most_expanded, expanded);
  }
  return total + most_expanded;
}

mx::array Transformer::embed(const mx::array& tokens) const {
  mx::array x = embedding_->rows(tokens);
  if (spec_.embedding_norm) x = Norm{std::nullopt, spec_.norm_eps}(x);
  return spec_.embedding_scale == 1 ? x : x * spec_.embedding_scale;
}

mx::array Transformer::join(const mx::array& embedded, const mx::array& hidden) const {
  const mx::array both =
      mx::concatenate({join_->embedding_norm(embedded), join_->hidden_norm(hidden)}, 1);
  return mx::astype(join_->matrix(both), mx::float32);
}

mx::array Transformer::run_layer(int layer, mx::array x, const Batch& batch) const {
  const Layer& w = layers_[layer];
  const auto add_branch = [&](const mx::array& result, const std::optional<Norm>& norm) {
    x = add_(x, norm ? (*norm)(result) : result);
  };

  if (const auto& half = w.mixer) {
    const auto mix = [&](const auto& mixer) { return mixer(half->norm(x), batch.segments); };
    add_branch(std::visit(mix, half->kind), half->output_norm);
  }
  if (const auto& half = w.feed_forward) {
    const mx::array input = half->norm(x);
    const Overloaded feed = {[&](const Mlp& mlp) { return mlp(input); },
                             [&](const Experts& experts) { return experts(x, input); }};
    add_branch(std::visit(feed, half->kind), half->output_norm);
  }
  if (w.input) x = add_(x, (*w.input)(x, *batch.tokens));
  return w.scale ? x * *w.scale : x;
}

mx::array Transformer::logits(const mx::array& x) const {
  const mx::array logits = mx::astype((*head_)(final_norm_(x)), mx::float32);
  const float cap = spec_.logit_cap;
  return cap > 0 ? cap * mx::tanh(logits / cap) : logits;
}

}  // namespace pd::mlx

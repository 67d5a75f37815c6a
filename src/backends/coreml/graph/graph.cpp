#include "backends/coreml/graph/graph.h"

#include "backends/coreml/graph/mixers.h"
#include "base/overloaded.h"

namespace pd::coreml {
namespace {

// One function. The hidden state is the model's times hidden_scale throughout.
class Graph {
 public:
  Graph(const Model& model, const Layout& layout, int past)
      : model_(model), spec_(model.spec), scale_(layout.hidden_scale), ops_(layout, past) {}

  Draft draft(Range layers) {
    x_ = ops_.input(feature::kHiddenIn, {1, spec_.hidden, 1, ops_.layout.chunk});
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      ops_.begin_layer(layer);
      add_layer(spec_.layers[layer], model_.layers[layer]);
    }
    if (!ops_.is_last()) ops_.output(x_, feature::kHiddenOut);
    ops_.output_peak();
    return ops_.finish();
  }

 private:
  void add_layer(const LayerSpec& layer, const LayerWeights& w) {
    if (layer.has_mixer()) {
      const Variable input = normed(w.mixer_norm);
      const Overloaded kinds = {
          [&](const AttentionSpec& kind) { return mix(ops_, spec_, kind, w.attention, input); },
          [&](const LinearAttentionSpec& kind) { return mix(ops_, kind, w.recurrent, input); },
          [&](const ShortConvSpec& kind) { return mix(ops_, kind, w.recurrent, input); },
          [](const auto& /*not among kFeatures*/) { return Variable(); }};
      const Variable result = std::visit(kinds, layer.mixer);
      if (ops_.is_last()) return;
      add_branch(result, layer.output_norm_eps, w.mixer_output_norm);
    }
    if (const auto* kind = std::get_if<MlpSpec>(&layer.feed_forward)) {
      add_branch(mlp(*kind, w.mlp, normed(w.feed_forward_norm)), layer.output_norm_eps,
                 w.feed_forward_output_norm);
    }
    if (spec_.layer_input)
      add_branch(layer_input(*spec_.layer_input, w.input), spec_.norm_eps, w.input.out_norm);
    if (layer.scaled) x_ = ops_.times(x_, w.scale);
  }

  Variable normed(const std::vector<float>& gain) {
    return ops_.norm(x_, 1, spec_.norm_eps * scale_ * scale_, gain);
  }

  // `result` is times kBranchScale. Without a norm, so is the hidden state.
  void add_branch(Variable result, std::optional<float> eps, const std::vector<float>& gain) {
    if (eps) result = ops_.norm(result, 1, *eps * kBranchScale * kBranchScale, gain, scale_);
    x_ = ops_.add(x_, result);
  }

  // One that is wider than an axis may be goes in blocks.
  Variable mlp(const MlpSpec& kind, const MlpWeights& w, const Variable& x) {
    const int each = round_up(ceil_div(kind.width, ceil_div(kind.width, kMaxAxis)), kRowElements);
    Variable sum;
    for (int first = 0; first < kind.width; first += each) {
      Weight gate = ops_.weight(w.gate, "gate projection");
      Weight up = ops_.weight(w.up, "up projection");
      Weight down = ops_.weight(w.down, "down projection");
      gate.rows = up.rows = down.cols = {first, std::min(first + each, kind.width)};
      const Variable gates = kind.has_gate() ? ops_.linear(x, gate) : Variable();
      const Variable inner =
          ops_.activate(kind.activation, gates, ops_.linear(x, up), kBranchScale);
      const Variable part = ops_.linear(ops_.watch(inner), down);
      sum = first == 0 ? part : ops_.add(ops_.watch(sum), part);
    }
    return sum;
  }

  // The driver gives the layer's part of the table, times its scale.
  Variable layer_input(const LayerInputSpec& kind, const LayerInputWeights& w) {
    const Variable embedded = ops_.input(feature::kEmbedded, x_.type.shape);
    const Variable projected =
        ops_.norm(ops_.linear(embedded, ops_.weight(w.projection, "input projection")), 1,
                  kind.projection_eps * scale_ * scale_, model_.input_norm);
    const Variable own =
        ops_.add(projected, ops_.input(feature::table(ops_.layer()), projected.type.shape));
    const Variable gate =
        ops_.times(ops_.linear(ops_.watch(x_), ops_.weight(w.gate, "input gate")), 1 / scale_);
    return ops_.linear(ops_.watch(ops_.activate(kind.activation, gate, own, kBranchScale)),
                       ops_.weight(w.out, "input's output projection"));
  }

  const Model& model_;
  const ModelSpec& spec_;
  float scale_;
  Parts ops_;
  Variable x_;
};

}  // namespace

// No constant depends on the past, so each function finds its own at the first one's offsets.
Draft draft_package(const Model& model, const Layout& layout, Range layers) {
  Draft package;
  for (const int past : layout.pasts) {
    Draft one = Graph(model, layout, past).draft(layers);
    package.functions.emplace_back(std::move(one.functions.front())).name = layout.function(past);
    if (package.blobs.empty()) package.blobs = std::move(one.blobs);
  }
  return package;
}

}  // namespace pd::coreml

// Fills a Model with the tensors that its spec calls for.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/error.h"
#include "model/gguf/gguf.h"
#include "model/model.h"
#include "model/quantiser.h"
#include "model/random_weights.h"
#include "model/safetensors.h"
#include "model/tensor_reader.h"

namespace pd {
namespace {

std::vector<float> times(std::vector<float> values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

// Matrices are taken in the order of LayerWeights::matrices, and converted if the options ask.
class Loader {
 public:
  Loader(Model& model, const Config& config, const WeightOptions& options, int threads,
         bool shapes_only)
      : model_(model),
        config_(config),
        hidden_(model.spec.hidden),
        options_(options),
        shapes_only_(shapes_only),
        reader_(model, config.tensors, threads, shapes_only) {}

  void load() {
    ModelSpec& spec = model_.spec;
    const bool has_embedding = reader_.has(Role::kEmbedding);
    const bool has_head = reader_.has(Role::kHead);
    if (config_.stored_head_unties && has_embedding && has_head) spec.tied_embeddings = false;
    // A tied model may keep its one matrix under either name.
    const bool only_head = spec.tied_embeddings && !has_embedding && has_head;
    model_.embedding = table(only_head ? Role::kHead : Role::kEmbedding, hidden_);
    model_.stored.front().first = usual_name(Role::kEmbedding, 0);
    if (spec.layer_input) {
      const int width = spec.layer_input->width;
      model_.input_table = table(Role::kInputTable, spec.layer_count() * width);
      model_.input_norm = times(vector(Role::kInputNorm, width), 1 / std::numbers::sqrt2_v<float>);
    }
    for (; layer_ < spec.layer_count(); ++layer_) load_layer(model_.layers.emplace_back());

    const std::size_t behind_kv = model_.stored.size();
    model_.final_norm = times(vector(Role::kFinalNorm, hidden_), config_.logit_scale);
    if (spec.embeds) {
      // It goes unused, but a file may have no tensor that is not read.
      if (has_head) reader_.matrix({Role::kHead, 0, spec.vocab, hidden_});
      spec.tied_embeddings = false;
      if (!shapes_only_) model_.head = identity_matrix();
    } else {
      model_.head = spec.tied_embeddings ? model_.embedding : table(Role::kHead, hidden_);
    }
    model_.stored.resize(behind_kv);
    model_.source->refuse_unread();
  }

  // Its layer is like the model's first with attention. The table must name the head's tensors.
  std::shared_ptr<const Model> load_prediction_head() {
    if (!options_.random && !reader_.has(Role::kJoin)) return nullptr;
    while (model_.spec.kv_width(layer_) == 0) ++layer_;
    const auto head = std::make_shared<Model>();
    *head = {.spec = model_.spec, .embedding = model_.embedding, .head = model_.head};
    head->spec.layers = {model_.spec.layers[layer_]};
    load_layer(head->layers.emplace_back());
    head->final_norm = vector(Role::kPredictionNorm, hidden_);
    head->join = {matrix({Role::kJoin, layer_, hidden_, 2 * hidden_}),
                  vector(Role::kJoinEmbeddingNorm, hidden_),
                  vector(Role::kJoinHiddenNorm, hidden_)};
    return head;
  }

 private:
  using Joined = std::map<Role, int>;

  void load_layer(LayerWeights& w) {
    const LayerSpec& layer = model_.spec.layers[layer_];
    const auto load_kind = [&](const auto& kind) { this->load(kind, w); };
    if (layer.has_mixer()) w.mixer_norm = vector(Role::kMixerNorm, hidden_);
    std::visit(load_kind, layer.mixer);
    if (layer.has_feed_forward()) w.feed_forward_norm = vector(Role::kFeedForwardNorm, hidden_);
    std::visit(load_kind, layer.feed_forward);
    if (layer.output_norm_eps) {
      w.mixer_output_norm = vector(Role::kMixerOutputNorm, hidden_);
      w.feed_forward_output_norm = vector(Role::kFeedForwardOutputNorm, hidden_);
    }
    if (model_.spec.layer_input) load(*model_.spec.layer_input, w);
    if (layer.scaled) w.scale = vector(Role::kLayerScale, 1).front();
  }

  void load(const AttentionSpec& spec, LayerWeights& layer) {
    AttentionWeights& w = layer.attention;
    const int q_dim = spec.q_dim();
    const int kv_dim = model_.spec.kv_width(layer_);
    const int fused = q_dim + (spec.v_from_k ? 1 : 2) * kv_dim;
    const Joined joined = {{Role::kQuery, q_dim},
                           {Role::kAttentionGate, q_dim},
                           {Role::kKey, kv_dim},
                           {Role::kValue, kv_dim}};
    const auto part = [&](Role role, int first) {
      return WantedTensor{
          role,   layer_,    first == 0 ? q_dim : kv_dim, hidden_, first, fused, 0, 0,
          joined, spec.heads};
    };
    w.q = matrix(part(Role::kQuery, 0));
    if (kv_dim > 0) {
      w.k = matrix(part(Role::kKey, q_dim));
      if (spec.v_from_k) {
        w.v = w.k;
        Matrix stored = model_.stored.back().second;
        model_.stored.emplace_back(usual_name(Role::kValue, layer_), stored);
      } else {
        w.v = matrix(part(Role::kValue, q_dim + kv_dim));
      }
    }
    if (spec.qkv_bias) w.q_bias = reader_.vector(part(Role::kQueryBias, 0));
    if (spec.qkv_bias && kv_dim > 0) {
      w.k_bias = reader_.vector(part(Role::kKeyBias, q_dim));
      w.v_bias = spec.v_from_k ? w.k_bias : reader_.vector(part(Role::kValueBias, q_dim + kv_dim));
    }
    if (spec.qk_norm) w.q_norm = vector(Role::kQueryNorm, spec.head_dim);
    if (spec.qk_norm && kv_dim > 0) w.k_norm = vector(Role::kKeyNorm, spec.head_dim);
    if (spec.sinks) w.sinks = vector(Role::kSinks, spec.heads);
    if (spec.gated) w.gate = matrix(part(Role::kAttentionGate, 0));
    w.out = matrix({Role::kAttentionOut, layer_, hidden_, q_dim});
    if (spec.out_bias) w.out_bias = vector(Role::kAttentionOutBias, hidden_);
  }

  void load(const LatentAttentionSpec& spec, LayerWeights& layer) {
    using enum Role;
    LatentAttentionWeights& w = layer.latent;
    const int heads = spec.heads;
    const Joined joined = {{kQueryPlain, heads * spec.plain_dim},
                           {kQueryRope, heads * spec.rope_dim},
                           {kLatent, spec.latent},
                           {kKeyRope, spec.rope_dim},
                           {kKeyUp, heads * spec.plain_dim},
                           {kValueUp, heads * spec.value_dim}};
    if (spec.q_rank > 0) {
      w.q_down = matrix({kQueryDown, layer_, spec.q_rank, hidden_});
      w.q_norm = vector(kQueryDownNorm, spec.q_rank);
    }
    const int q_cols = spec.q_rank > 0 ? spec.q_rank : hidden_;
    w.q_plain = one_of(joined, kQueryPlain, q_cols, heads);
    w.q_rope = one_of(joined, kQueryRope, q_cols, heads);
    w.latent = one_of(joined, kLatent, hidden_);
    w.k_rope = one_of(joined, kKeyRope, hidden_);
    w.latent_norm = vector(kLatentNorm, spec.latent);
    const auto for_each_head = [&](Role role, int rows, int cols) {
      std::vector<Matrix> all(heads);
      for (int head = 0; head < heads; ++head) {
        all[head] = matrix({role, layer_, rows, cols, 0, 0, head, heads, joined, heads});
      }
      return all;
    };
    w.k_up = for_each_head(kKeyUp, spec.latent, spec.plain_dim);
    w.v_up = for_each_head(kValueUp, spec.value_dim, spec.latent);
    w.out = matrix({kAttentionOut, layer_, hidden_, heads * spec.value_dim});
  }

  void load(const LinearAttentionSpec& spec, LayerWeights& layer) {
    using enum Role;
    RecurrentWeights& w = layer.recurrent;
    const bool delta = spec.rule == LinearAttentionSpec::Rule::kDelta;
    const Joined joined = {{kRecurrentQuery, spec.k_dim()},
                           {kRecurrentKey, spec.k_dim()},
                           {kRecurrentValue, spec.v_dim()},
                           {kRecurrentGate, spec.v_dim()},
                           {kStep, spec.heads},
                           {kStrength, spec.heads}};
    const auto input = [&](Role role) { return one_of(joined, role, hidden_, spec.key_heads); };
    w = {input(kRecurrentQuery), input(kRecurrentKey), input(kRecurrentValue),
         input(kRecurrentGate), input(kStep)};
    if (delta) w.strength = input(kStrength);
    // Files have Mamba's channels as values, keys and queries.
    const int k_dim = spec.k_dim();
    const int v_dim = spec.v_dim();
    w.conv =
        delta ? load_conv(spec.conv(), {{0, spec.conv().channels}}, false)
              : load_conv(spec.conv(),
                          {{v_dim + k_dim, v_dim + 2 * k_dim}, {v_dim, v_dim + k_dim}, {0, v_dim}},
                          true);
    w.step_bias = numbers(kStepBias, {spec.heads});
    w.rate = numbers(kRate, {spec.heads});
    if (!delta) w.skip = numbers(kSkip, {spec.heads});
    const std::vector<float> norm = numbers(kRecurrentNorm, {delta ? spec.value_dim : v_dim});
    while (std::ssize(w.norm) < v_dim) w.norm.insert(w.norm.end(), norm.begin(), norm.end());
    w.out = matrix({kRecurrentOut, layer_, hidden_, v_dim});
  }

  void load(const ShortConvSpec& spec, LayerWeights& layer) {
    using enum Role;
    const int width = spec.conv.channels;
    const Joined joined = {
        {kRecurrentKey, width}, {kRecurrentValue, width}, {kRecurrentGate, width}};
    layer.recurrent = {.k = one_of(joined, kRecurrentKey, hidden_),
                       .v = one_of(joined, kRecurrentValue, hidden_),
                       .gate = one_of(joined, kRecurrentGate, hidden_),
                       .conv = load_conv(spec.conv, {{0, width}}, false),
                       .out = matrix({kRecurrentOut, layer_, hidden_, width})};
  }

  // `order` has the file's channels as we want them.
  ConvWeights load_conv(const ConvSpec& spec, const std::vector<Range>& order, bool biased) {
    const std::vector<float> weights = numbers(Role::kConv, {spec.channels, 1, spec.taps});
    const std::vector<float> bias =
        biased ? numbers(Role::kConvBias, {spec.channels}) : std::vector<float>(spec.channels);
    ConvWeights w;
    for (int tap = 0; tap < spec.taps; ++tap) {
      for (const Range& run : order) {
        for (int channel = run.begin; channel < run.end; ++channel) {
          w.weights.push_back(weights[channel * spec.taps + tap]);
          if (tap == 0) w.bias.push_back(bias[channel]);
        }
      }
    }
    return w;
  }

  static void load(Absent /*half*/, LayerWeights& /*layer*/) {}

  void load(const MlpSpec& spec, LayerWeights& layer, bool shared = false) {
    using enum Role;
    const int width = spec.width;
    MlpWeights& w = layer.mlp;
    if (spec.has_gate())
      w.gate = matrix({shared ? kSharedGate : kGate, layer_, width, hidden_, 0, 2 * width});
    w.up = matrix({shared ? kSharedUp : kUp, layer_, width, hidden_, width, 2 * width});
    w.down = matrix({shared ? kSharedDown : kDown, layer_, hidden_, width});
  }

  void load(const ExpertsSpec& spec, LayerWeights& layer) {
    ExpertsWeights& w = layer.experts;
    if (spec.dense) {
      load(*spec.dense, layer);
      w.router_norm =
          times(vector(Role::kRouterNorm, hidden_), 1 / std::sqrt(static_cast<float>(hidden_)));
      w.norm = vector(Role::kExpertsNorm, hidden_);
      w.output_norm = vector(Role::kExpertsOutputNorm, hidden_);
      w.dense_output_norm = vector(Role::kDenseOutputNorm, hidden_);
      w.scales = vector(Role::kExpertScales, spec.count);
    }
    if (spec.shared) load(*spec.shared, layer, true);
    if (spec.shared_gated) w.shared_gate = numbers(Role::kSharedExpertGate, {1, hidden_});
    if (spec.sigmoid) w.choice_bias = numbers(Role::kChoiceBias, {spec.count});
    w.router = reader_.matrix({Role::kRouter, layer_, spec.count, hidden_});
    if (w.router.quantised && !shapes_only_) w.router = expanded(w.router, DType::kF32);
    if (spec.bias) w.router_bias = vector(Role::kRouterBias, spec.count);

    const int width = spec.each.width;
    for (int expert = 0; expert < spec.count; ++expert) {
      const auto in = [&](Role role, int first) {
        return WantedTensor{role, layer_, width, hidden_, first, 2 * width, expert, spec.count};
      };
      const auto out = [&](Role role) {
        return WantedTensor{role, layer_, hidden_, width, 0, 0, expert, spec.count};
      };
      MlpWeights& one = w.each.emplace_back();
      one = {spec.each.has_gate() ? matrix(in(Role::kExpertGate, 0)) : Matrix(),
             matrix(in(Role::kExpertUp, width)), matrix(out(Role::kExpertDown))};
      if (!spec.bias) continue;
      one.gate_bias = reader_.vector(in(Role::kExpertGateBias, 0));
      one.up_bias = reader_.vector(in(Role::kExpertUpBias, width));
      one.down_bias = reader_.vector(out(Role::kExpertDownBias));
    }
  }

  void load(const LayerInputSpec& spec, LayerWeights& layer) {
    const int width = spec.width;
    layer.input = {matrix({Role::kInputProjection, layer_, width, hidden_, layer_ * width,
                           model_.spec.layer_count() * width}),
                   matrix({Role::kInputGate, layer_, width, hidden_}),
                   matrix({Role::kInputOut, layer_, hidden_, width}),
                   vector(Role::kInputOutNorm, hidden_)};
  }

  std::vector<float> vector(Role role, int size) { return reader_.vector({role, layer_, size}); }

  std::vector<float> numbers(Role role, const std::vector<int>& shape) {
    return reader_.numbers(role, layer_, shape);
  }

  Matrix one_of(const Joined& joined, Role role, int cols, int heads = 1) {
    return matrix({.role = role,
                   .layer = layer_,
                   .rows = joined.at(role),
                   .cols = cols,
                   .joined = joined,
                   .heads = heads});
  }

  Matrix matrix(const WantedTensor& wanted) {
    return converted(reader_.matrix(wanted), options_.bits);
  }

  // An error in these goes straight into every token and every logit.
  Matrix table(Role role, int cols) {
    return converted(reader_.matrix({role, 0, model_.spec.vocab, cols}), options_.bits > 0 ? 8 : 0);
  }

  Matrix identity_matrix() {
    Matrix result = {model_.type(), hidden_, hidden_};
    std::byte* data = model_.converted.emplace_back(result.bytes()).data();
    std::vector<float> row(hidden_);
    for (int i = 0; i < hidden_; ++i) {
      row[i] = 1;
      convert(row.data(), DType::kF32, data + i * result.row_bytes(), result.type, hidden_);
      row[i] = 0;
    }
    result.data = data;
    return result;
  }

  Matrix converted(const Matrix& stored, int bits) {
    const int stored_bits = stored.quantised ? stored.quantised->scheme().bits : 16;
    if (bits > 0 && bits < stored_bits && stored.cols % symmetric_scheme(bits).block == 0) {
      return Matrix::of(*model_.quantisers.emplace_back(make_quantiser(stored, bits)), stored.rows,
                        stored.cols);
    }
    if (!options_.type || (stored.type == *options_.type && !stored.quantised)) return stored;
    if (!std::exchange(has_room_, true)) require_memory(model_.spec, *options_.type);
    return expanded(stored, *options_.type);
  }

  Matrix expanded(const Matrix& stored, DType type) {
    Matrix result = {type, stored.rows, stored.cols};
    std::byte* data = model_.converted.emplace_back(result.bytes()).data();
    for (int row = 0; row < stored.rows; ++row) {
      stored.read_row(row, data + row * result.row_bytes(), result.type);
    }
    stored.release({0, stored.rows});
    result.data = data;
    return result;
  }

  Model& model_;
  const Config& config_;
  int hidden_;
  WeightOptions options_;
  bool shapes_only_;
  TensorReader reader_;
  int layer_ = 0;
  bool has_room_ = false;
};

// A head only drafts, so a model is none the worse for one that cannot be read.
void add_prediction_head(Model& model, Config config, const WeightOptions& options, int threads) {
  using enum WeightOptions::Head;
  const std::string& pattern = config.tensors.prediction_layer;
  if (options.prediction_head == kSkipped || pattern.empty() || model.spec.embeds ||
      (options.random && options.prediction_head != kWanted)) {
    return;
  }
  const std::string layer = fmt::format(fmt::runtime(pattern), model.spec.layer_count());
  for (TensorPlace& place : config.tensors.places) {
    if (place.name.starts_with('@')) place.name.replace(0, 1, layer);
  }
  const std::size_t stored = model.stored.size();
  try {
    model.prediction_head = Loader(model, config, options, threads, false).load_prediction_head();
  } catch (const Error&) {
    if (options.prediction_head == kWanted) throw;
  }
  model.stored.resize(stored);
}

}  // namespace

std::shared_ptr<const Model> prediction_head_of(const std::shared_ptr<const Model>& model) {
  if (!model->prediction_head) return nullptr;
  return {model, model->prediction_head.get()};
}

std::shared_ptr<const Model> load_model(const std::filesystem::path& folder, const Config& config,
                                        const WeightOptions& options, int threads) {
  const ModelSpec& spec = config.spec;
  auto model = std::make_shared<Model>();
  model->spec = spec;
  std::error_code has_no_files;
  model->path = std::filesystem::absolute(folder, has_no_files).lexically_normal();
  if (options.random) {
    const DType type = options.type.value_or(config.dtype);
    require_memory(spec, type);
    // A trained model whose scores are not scaled has small weights in its keys' norm instead.
    const auto* first = std::get_if<AttentionSpec>(&spec.layers.front().mixer);
    const float key_norm_scale = first && first->scale() == 1 ? 0.125F : 1;
    model->source = make_random_weights(type, config.initializer_range, key_norm_scale);
  } else if (gguf::is_file(folder)) {
    model->source = gguf::open_tensors(folder, spec, threads);
  } else {
    model->source = open_safetensors(folder);
  }

  return read_checked(*model, [&] {
    Loader(*model, config, options, threads, false).load();
    add_prediction_head(*model, config, options, threads);
    return model;
  });
}

void check_tensors(std::unique_ptr<TensorSource> source, const Config& config) {
  Model model = {.spec = config.spec, .source = std::move(source)};
  Loader(model, config, {}, 1, true).load();
}

}  // namespace pd

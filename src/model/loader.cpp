// Fills a Model with the tensors that its spec calls for.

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
    model_.head = spec.tied_embeddings ? model_.embedding : table(Role::kHead, hidden_);
    model_.stored.resize(behind_kv);
    model_.source->refuse_unread();
  }

 private:
  void load_layer(LayerWeights& w) {
    const LayerSpec& layer = model_.spec.layers[layer_];
    const auto load_kind = [&](const auto& kind) { this->load(kind, w); };
    w.mixer_norm = vector(Role::kMixerNorm, hidden_);
    std::visit(load_kind, layer.mixer);
    w.feed_forward_norm = vector(Role::kFeedForwardNorm, hidden_);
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
    const auto part = [&](Role role, int first) {
      return WantedTensor{role, layer_, first == 0 ? q_dim : kv_dim, hidden_, first, fused};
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
    if (spec.gated) w.gate = matrix({Role::kAttentionGate, layer_, q_dim, hidden_});
    w.out = matrix({Role::kAttentionOut, layer_, hidden_, q_dim});
    if (spec.out_bias) w.out_bias = vector(Role::kAttentionOutBias, hidden_);
  }

  void load(const MlpSpec& spec, LayerWeights& layer) {
    const int width = spec.width;
    layer.mlp = {matrix({Role::kGate, layer_, width, hidden_, 0, 2 * width}),
                 matrix({Role::kUp, layer_, width, hidden_, width, 2 * width}),
                 matrix({Role::kDown, layer_, hidden_, width})};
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
      one = {matrix(in(Role::kExpertGate, 0)), matrix(in(Role::kExpertUp, width)),
             matrix(out(Role::kExpertDown))};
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

  Matrix matrix(const WantedTensor& wanted) {
    return converted(reader_.matrix(wanted), options_.bits);
  }

  // An error in these goes straight into every token and every logit.
  Matrix table(Role role, int cols) {
    return converted(reader_.matrix({role, 0, model_.spec.vocab, cols}), options_.bits > 0 ? 8 : 0);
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

}  // namespace

std::shared_ptr<const Model> load_model(const std::filesystem::path& folder, const Config& config,
                                        const WeightOptions& options, int threads) {
  const ModelSpec& spec = config.spec;
  auto model = std::make_shared<Model>();
  model->spec = spec;
  if (options.random) {
    const DType type = options.type.value_or(config.dtype);
    require_memory(spec, type);
    // A trained model whose scores are not scaled has small weights in its keys' norm instead.
    const float key_norm_scale = spec.attention(0).scale() == 1 ? 0.125F : 1;
    model->source = make_random_weights(type, config.initializer_range, key_norm_scale);
  } else if (gguf::is_file(folder)) {
    model->source = gguf::open_tensors(folder, spec, threads);
  } else {
    model->source = open_safetensors(folder);
  }

  return read_checked(*model, [&] {
    Loader(*model, config, options, threads, false).load();
    return model;
  });
}

void check_tensors(std::unique_ptr<TensorSource> source, const Config& config) {
  Model model = {.spec = config.spec, .source = std::move(source)};
  Loader(model, config, {}, 1, true).load();
}

}  // namespace pd

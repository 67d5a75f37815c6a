#include "model/model.h"

#include "base/error.h"
#include "base/system.h"
#include "model/random_weights.h"
#include "model/safetensors.h"

namespace pd {
namespace {

void require_memory(const ModelSpec& spec, DType type) {
  const std::size_t tables = spec.embedding_parameters() * (spec.tied_embeddings ? 1 : 2);
  const std::size_t needed = (spec.layer_parameters() + tables) * size_of(type);
  if (const std::size_t free = available_memory(); needed > free) {
    fail("the weights need {} of memory as {}, and {} is free; use a smaller model or type",
         format_bytes(needed), name_of(type), format_bytes(free));
  }
}

// Takes tensors from the model's source, converting matrices if asked to.
class Loader {
 public:
  Loader(Model& model, std::optional<DType> type) : model_(model), type_(type) {}

  std::vector<float> vector(const std::string& name, int size) {
    const Matrix stored = model_.source->get(name, {size});
    std::vector<float> values(size);
    stored.read_row(0, values.data());
    return values;
  }

  Matrix matrix(const std::string& name, int rows, int cols) {
    const Matrix stored = model_.source->get(name, {rows, cols});
    if (!type_ || stored.type == *type_) return stored;
    if (model_.converted.empty()) require_memory(model_.spec, *type_);
    Matrix result = {*type_, rows, cols};
    std::byte* data = model_.converted.emplace_back(result.bytes()).data();
    convert(stored.data, stored.type, data, *type_, static_cast<std::size_t>(rows) * cols);
    model_.source->release(name);
    result.data = data;
    return result;
  }

  LayerWeights layer(int index) {
    const ModelSpec& spec = model_.spec;
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const std::string attention = prefix + "self_attn.";
    LayerWeights w;
    w.attention_norm = vector(prefix + "input_layernorm.weight", spec.hidden);
    w.q = matrix(attention + "q_proj.weight", spec.q_dim(), spec.hidden);
    w.k = matrix(attention + "k_proj.weight", spec.kv_dim(), spec.hidden);
    w.v = matrix(attention + "v_proj.weight", spec.kv_dim(), spec.hidden);
    if (spec.qkv_bias) {
      w.q_bias = vector(attention + "q_proj.bias", spec.q_dim());
      w.k_bias = vector(attention + "k_proj.bias", spec.kv_dim());
      w.v_bias = vector(attention + "v_proj.bias", spec.kv_dim());
    }
    if (spec.qk_norm) {
      w.q_norm = vector(attention + "q_norm.weight", spec.head_dim);
      w.k_norm = vector(attention + "k_norm.weight", spec.head_dim);
    }
    w.out = matrix(attention + "o_proj.weight", spec.hidden, spec.q_dim());
    w.mlp_norm = vector(prefix + "post_attention_layernorm.weight", spec.hidden);
    w.gate = matrix(prefix + "mlp.gate_proj.weight", spec.intermediate, spec.hidden);
    w.up = matrix(prefix + "mlp.up_proj.weight", spec.intermediate, spec.hidden);
    w.down = matrix(prefix + "mlp.down_proj.weight", spec.hidden, spec.intermediate);
    return w;
  }

 private:
  Model& model_;
  std::optional<DType> type_;
};

}  // namespace

std::size_t Model::bytes_per_token() const {
  std::size_t total = head.bytes();
  for (const LayerWeights& w : layers) {
    for (const Matrix& matrix : {w.q, w.k, w.v, w.out, w.gate, w.up, w.down}) {
      total += matrix.bytes();
    }
  }
  return total;
}

std::size_t Model::bytes() const {
  return bytes_per_token() + (spec.tied_embeddings ? 0 : embedding.bytes());
}

std::shared_ptr<const Model> load_model(const std::filesystem::path& folder, const Config& config,
                                        const WeightOptions& options) {
  const ModelSpec& spec = config.spec;
  auto model = std::make_shared<Model>();
  model->spec = spec;
  if (options.random) {
    const DType type = options.type.value_or(config.dtype);
    require_memory(spec, type);
    model->source = make_random_weights(type, config.initializer_range);
  } else {
    model->source = open_safetensors(folder);
  }

  Loader load(*model, options.type);
  const std::string embedding = "model.embed_tokens.weight";
  const std::string head = "lm_head.weight";
  // A tied model may keep its one matrix under either name.
  const bool only_head =
      spec.tied_embeddings && !model->source->has(embedding) && model->source->has(head);
  model->embedding = load.matrix(only_head ? head : embedding, spec.vocab, spec.hidden);
  model->head =
      spec.tied_embeddings ? model->embedding : load.matrix(head, spec.vocab, spec.hidden);
  for (int layer = 0; layer < spec.layers; ++layer) model->layers.push_back(load.layer(layer));
  model->final_norm = load.vector("model.norm.weight", spec.hidden);
  return model;
}

}  // namespace pd

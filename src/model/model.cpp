#include "model/model.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/system.h"
#include "model/gguf/gguf.h"
#include "model/quantiser.h"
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
  Loader(Model& model, const WeightOptions& options) : model_(model), options_(options) {}

  std::vector<float> vector(const std::string& name, int size) {
    const Matrix stored = get(name, {size});
    std::vector<float> values(size);
    stored.read_row(0, values.data());
    return values;
  }

  Matrix matrix(const std::string& name, int rows, int cols) {
    return converted(get(name, {rows, cols}), options_.bits);
  }

  // An error in these goes straight into every token and every logit.
  Matrix table(const std::string& name) {
    const Matrix stored = get(name, {model_.spec.vocab, model_.spec.hidden});
    return converted(stored, options_.bits > 0 ? 8 : 0);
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
  Matrix get(const std::string& name, const std::vector<int>& shape) {
    return model_.stored.emplace_back(name, model_.source->get(name, shape)).second;
  }

  Matrix converted(const Matrix& stored, int bits) {
    const int stored_bits = stored.quantised ? stored.quantised->scheme().bits : 16;
    if (bits > 0 && bits < stored_bits && stored.cols % symmetric_scheme(bits).block == 0) {
      return Matrix::of(*model_.quantisers.emplace_back(make_quantiser(stored, bits)), stored.rows,
                        stored.cols);
    }
    if (!options_.type || (stored.type == *options_.type && !stored.quantised)) return stored;
    if (model_.converted.empty()) require_memory(model_.spec, *options_.type);
    Matrix result = {*options_.type, stored.rows, stored.cols};
    std::byte* data = model_.converted.emplace_back(result.bytes()).data();
    for (int row = 0; row < stored.rows; ++row) {
      stored.read_row(row, data + row * result.row_bytes(), result.type);
    }
    stored.release({0, stored.rows});
    result.data = data;
    return result;
  }

  Model& model_;
  WeightOptions options_;
};

void take_weights(Model& model, const WeightOptions& options) {
  const ModelSpec& spec = model.spec;
  Loader load(model, options);
  const std::string embedding = "model.embed_tokens.weight";
  const std::string head = "lm_head.weight";
  // A tied model may keep its one matrix under either name.
  const bool only_head =
      spec.tied_embeddings && !model.source->has(embedding) && model.source->has(head);
  model.embedding = load.table(only_head ? head : embedding);
  model.stored.front().first = embedding;
  for (int layer = 0; layer < spec.layers; ++layer) model.layers.push_back(load.layer(layer));
  const std::size_t behind_kv = model.stored.size();
  model.final_norm = load.vector("model.norm.weight", spec.hidden);
  model.head = spec.tied_embeddings ? model.embedding : load.table(head);
  model.stored.resize(behind_kv);
}

}  // namespace

std::string Model::type_name() const {
  std::map<std::string, std::size_t> sizes;
  for (const LayerWeights& w : layers) {
    for (const Matrix* matrix : w.matrices()) sizes[matrix->type_name()] += matrix->bytes();
  }
  return std::ranges::max_element(sizes, {}, [](const auto& size) { return size.second; })->first;
}

std::size_t Model::bytes_per_token() const {
  std::size_t total = head.bytes();
  for (const LayerWeights& w : layers) {
    for (const Matrix* matrix : w.matrices()) total += matrix->bytes();
  }
  return total;
}

std::size_t Model::bytes() const {
  return bytes_per_token() + (spec.tied_embeddings ? 0 : embedding.bytes());
}

void Model::check_files() const {
  if (source) source->check_files();
}

std::shared_ptr<const Model> load_model(const std::filesystem::path& folder, const Config& config,
                                        const WeightOptions& options, int threads) {
  const ModelSpec& spec = config.spec;
  auto model = std::make_shared<Model>();
  model->spec = spec;
  if (options.random) {
    const DType type = options.type.value_or(config.dtype);
    require_memory(spec, type);
    model->source = make_random_weights(type, config.initializer_range);
  } else if (gguf::is_file(folder)) {
    model->source = gguf::open_tensors(folder, spec, threads);
  } else {
    model->source = open_safetensors(folder);
  }

  return read_checked(*model, [&] {
    take_weights(*model, options);
    return model;
  });
}

void check_tensors(std::unique_ptr<TensorSource> source, const ModelSpec& spec) {
  Model model = {.spec = spec, .source = std::move(source)};
  take_weights(model, {});
}

}  // namespace pd

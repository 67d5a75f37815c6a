#include "model/model.h"

#include <algorithm>
#include <map>

namespace pd {

std::string Model::type_name() const {
  std::map<std::string, std::size_t> sizes;
  for (const LayerWeights& w : layers) {
    for (const Matrix* matrix : w.matrices()) sizes[matrix->type_name()] += matrix->bytes();
  }
  return std::ranges::max_element(sizes, {}, [](const auto& size) { return size.second; })->first;
}

std::size_t Model::bytes_per_token() const {
  std::size_t total = head.bytes() + expert_bytes_per_token();
  for (const LayerWeights& layer : layers) {
    total += layer.bytes();
    for (const MlpWeights& expert : layer.experts.each) total -= expert.bytes();
  }
  return total;
}

std::size_t Model::expert_bytes_per_token() const {
  std::size_t total = 0;
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    if (const auto* experts = std::get_if<ExpertsSpec>(&spec.layers[layer].feed_forward))
      total += experts->chosen * layers[layer].experts.each.front().bytes();
  }
  return total;
}

std::size_t Model::bytes() const {
  std::size_t total = embedding.bytes() + input_table.bytes();
  for (const LayerWeights& layer : layers) total += layer.bytes();
  return total + (spec.tied_embeddings ? 0 : head.bytes());
}

void Model::check_files() const {
  if (source) source->check_files();
}

std::shared_ptr<const Model> part_of(const std::shared_ptr<const Model>& model, Range layers) {
  const auto both = std::make_shared<std::pair<std::shared_ptr<const Model>, Model>>();
  both->first = model;  // the matrices point into it
  const bool has_head = layers.end == model->spec.layer_count();
  const bool has_embedding = layers.begin == 0 || model->spec.layer_input;
  Model& part = both->second;
  part = {.spec = model->spec,
          .embedding = has_embedding ? model->embedding : Matrix(),
          .input_table = model->input_table,
          .input_norm = model->input_norm,
          .layers = {model->layers.begin() + layers.begin, model->layers.begin() + layers.end},
          .final_norm = model->final_norm,
          .head = has_head ? model->head : Matrix(),
          .prediction_head = has_head ? model->prediction_head : nullptr,
          .part = {layers.begin, has_head}};
  part.spec.tied_embeddings &= has_embedding && has_head;
  part.spec.layers = {model->spec.layers.begin() + layers.begin,
                      model->spec.layers.begin() + layers.end};
  for (LayerSpec& layer : part.spec.layers) {
    auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    if (attention && attention->kv_from) *attention->kv_from -= layers.begin;
  }
  return {both, &part};
}

}  // namespace pd

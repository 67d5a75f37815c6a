#include "model/model.h"

#include <algorithm>
#include <map>

namespace pd {
namespace {

std::size_t bytes_of(const LayerWeights& layer) {
  std::size_t total = 0;
  for (const Matrix* matrix : layer.matrices()) total += matrix->bytes();
  return total;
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
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    total += bytes_of(layers[layer]);
    if (const auto* experts = std::get_if<ExpertsSpec>(&spec.layers[layer].feed_forward)) {
      const MlpWeights& one = layers[layer].experts.each.front();
      total -= (experts->count - experts->chosen) *
               (one.gate.bytes() + one.up.bytes() + one.down.bytes());
    }
  }
  return total;
}

std::size_t Model::bytes() const {
  std::size_t total = embedding.bytes() + input_table.bytes();
  for (const LayerWeights& layer : layers) total += bytes_of(layer);
  return total + (spec.tied_embeddings ? 0 : head.bytes());
}

void Model::check_files() const {
  if (source) source->check_files();
}

}  // namespace pd

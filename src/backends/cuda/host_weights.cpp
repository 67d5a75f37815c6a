#include "backends/cuda/host_weights.h"

namespace pd::cuda {

HostWeights::HostWeights(const DeviceWeights& weights, const MakeHostProducts& make, int threads,
                         bool pins) {
  std::vector<const Matrix*> all;
  for (const DeviceWeights::Layer& layer : weights.layers) {
    for (const Projection* weight : layer.on_host()) {
      for (const Projection::Source& source : weight->on_host) {
        for (const auto& expert : source.experts)
          all.insert(all.end(), expert.begin(), expert.end());
      }
    }
  }
  products_ = make(all, threads);
  void* block = const_cast<std::byte*>(products_->block().data());
  if (pins && cudaHostRegister(block, products_->block().size(), 0) == cudaSuccess)
    pinned_.reset(block);
  cudaGetLastError();
}

std::span<const std::byte> HostWeights::bytes_of(const Projection& weight, int part,
                                                 Range experts) const {
  return {products_->data_of(*weight.on_host[part].experts[experts.begin].front()),
          experts.size() * recipe(weight, part).from_step};
}

Repack HostWeights::recipe(const Projection& weight, int part) const {
  return recipe_for(weight.on_host[part], weight.parts[part], products_->lanes());
}

Repack recipe_for(const Projection::Source& source, const DeviceMatrix& to, int lanes) {
  Repack recipe = {.in_turn = source.in_turn, .lanes = lanes, .to = to};
  for (const Matrix* matrix : source.experts.front()) {
    recipe.sources.at(recipe.source_count++) = {recipe.from_step, matrix->rows, matrix->type};
    recipe.from_step += host_bytes(*matrix, lanes);
    recipe.cols = matrix->cols;
  }
  return recipe;
}

}  // namespace pd::cuda

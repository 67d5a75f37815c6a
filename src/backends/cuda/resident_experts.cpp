#include "backends/cuda/resident_experts.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/kernels/experts.h"

namespace pd::cuda {

ResidentExperts::ResidentExperts(const ModelSpec& spec, const DeviceWeights& weights,
                                 const HostWeights& host, cudaStream_t compute, cudaStream_t copies)
    : weights_(weights), host_(host), compute_(compute), copies_(copies) {
  std::vector<int> on_host;
  std::size_t slot_bytes = 0;
  std::size_t padding = 0;
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    const DeviceWeights::Mlp& each = weights.layers[layer].experts.each;
    if (each.down.on_host.empty()) continue;
    on_host.push_back(layer);
    for (const Projection* weight : {&each.gate_up, &each.down}) {
      for (int part = 0; part < std::ssize(weight->parts); ++part) {
        slot_bytes += weight->parts[part].expert_bytes;
        padding += kAlignment;
        staging_bytes_ = std::max(staging_bytes_, host.recipe(*weight, part).from_step);
      }
    }
  }
  if (on_host.empty()) return;
  const std::size_t room =
      weights.pool.size() - std::min(weights.pool.size(), staging_bytes_ + padding);
  slot_count_ = static_cast<int>(std::min<std::size_t>(room / slot_bytes, kMaxExperts));

  int first = 0;
  for (const int layer : on_host) {
    const auto& experts = std::get<ExpertsSpec>(spec.layers[layer].feed_forward);
    layers_.emplace(layer, Layer{{experts.count, slot_count_, experts.chosen},
                                 first,
                                 weights.layers[layer].experts.each});
    first += experts.count;
  }
  table_ = device_zeros<int>(first);
  if (has_room()) lay_out();
  upload_table();
}

void ResidentExperts::lay_out() {
  std::size_t used = staging_bytes_;
  for (auto& [index, layer] : layers_) {
    for (Projection* weight : {&layer.weights.gate_up, &layer.weights.down}) {
      for (DeviceMatrix& part : weight->parts) {
        used = round_up(used, kAlignment);
        part.data = &weights_.pool[used];
        part.slots = slots(index);
        used += slot_count_ * part.expert_bytes;
      }
    }
  }
}

// From memory that is not pinned, so the table has been read when the call returns.
void ResidentExperts::upload_table() {
  std::vector<int> table;
  table.reserve(uploaded_.size());
  for (const auto& [index, layer] : layers_)
    table.insert(table.end(), layer.cache.slots().begin(), layer.cache.slots().end());
  if (table == uploaded_) return;
  uploaded_ = std::move(table);
  check(cudaMemcpyAsync(table_.get(), uploaded_.data(), std::span(uploaded_).size_bytes(),
                        cudaMemcpyHostToDevice, compute_));
}

void ResidentExperts::begin_step() {
  if (copied_) check(cudaStreamWaitEvent(compute_, copied_.get()));
  copied_.reset();
  for (auto& [index, layer] : layers_) layer.moves = layer.cache.advance();
  upload_table();
}

void ResidentExperts::start_copies() {
  bool any = false;
  for (auto& [index, layer] : layers_) {
    for (const auto [expert, slot] : std::exchange(layer.moves, {})) {
      any = true;
      for (const Projection* weight : {&layer.weights.gate_up, &layer.weights.down}) {
        for (int part = 0; part < std::ssize(weight->parts); ++part) {
          const auto bytes = host_.bytes_of(*weight, part, {expert, expert + 1});
          check(cudaMemcpyAsync(weights_.pool.data(), bytes.data(), bytes.size(),
                                cudaMemcpyHostToDevice, copies_));
          Repack recipe = host_.recipe(*weight, part);
          recipe.from = weights_.pool.data();
          recipe.out =
              &weights_.pool[recipe.to.data - weights_.pool.data() + slot * recipe.to.expert_bytes];
          repack({copies_}, recipe, 1);
        }
      }
    }
  }
  if (any) copied_ = record(copies_);
}

void ResidentExperts::clear() {
  for (auto& [index, layer] : layers_) layer.cache.clear();
  begin_step();
}

}  // namespace pd::cuda

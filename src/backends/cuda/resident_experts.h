#pragma once

#include <map>
#include <vector>

#include "backends/cuda/host_weights.h"
#include "device/expert_cache.h"

namespace pd::cuda {

// Keeps the host's most chosen experts in the pool, while that is not needed for streaming.
class ResidentExperts {
 public:
  ResidentExperts(const ModelSpec& spec, const DeviceWeights& weights, const HostWeights& host,
                  cudaStream_t compute, cudaStream_t copies);

  bool has_room() const { return slot_count_ > 0; }
  // These are for a layer whose experts lie on the host. The last is for any thread, during a step.
  const DeviceWeights::Mlp& weights(int layer) const { return layers_.at(layer).weights; }
  const int* slots(int layer) const { return table_.get() + layers_.at(layer).first; }
  ExpertCache& cache(int layer) { return layers_.at(layer).cache; }

  // Both are for a step that began after the one before had ended: before it is queued, and after.
  void begin_step();
  void start_copies();
  // It empties the slots, for the steps that are queued from now on.
  void clear();

 private:
  struct Layer {
    ExpertCache cache;
    int first = 0;  // in table_
    DeviceWeights::Mlp weights;
    std::vector<ExpertCache::Move> moves;
  };

  void lay_out();
  void upload_table();

  const DeviceWeights& weights_;
  const HostWeights& host_;
  cudaStream_t compute_;
  cudaStream_t copies_;
  std::map<int, Layer> layers_;
  int slot_count_ = 0;
  std::size_t staging_bytes_ = 0;  // at the pool's start
  DeviceArray<int> table_;         // all layers' ExpertCache::slots
  std::vector<int> uploaded_;
  Event copied_;
};

}  // namespace pd::cuda

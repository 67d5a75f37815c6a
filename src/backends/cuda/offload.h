#pragma once

#include <map>
#include <set>

#include "backends/cuda/cuda.h"
#include "backends/cuda/host_calls.h"
#include "backends/cuda/resident_experts.h"
#include "backends/cuda/streamer.h"

namespace pd::cuda {

// Runs steps of a model that has weights on the host, as its Offloading says.
class Offload {
 public:
  Offload(const Model& model, const DeviceWeights& weights, const Offloading& plan,
          const CudaOptions& options, int threads, cudaStream_t stream);
  ~Offload() { cudaStreamSynchronize(copies_.get()); }
  Offload(const Offload&) = delete;
  Offload& operator=(const Offload&) = delete;

  // Whether all of a step's weights come to the card. It then cannot be a graph.
  bool streams(std::span<const Item> items) const;
  // Has `enqueue` queue the step. Unless it is streamed, it is done when this returns.
  void run(std::span<const Item> items, const std::function<void()>& enqueue);

  // The rest is for `enqueue`. These go around a layer; the first says whether it has been brought.
  bool begin_layer(int layer);
  void end_layer(int layer);

  const Mailbox& mailbox() const { return calls_.mailbox(); }
  // For a projection, or for the `down` of a layer's experts.
  int call_for(const Projection& weight) const { return numbers_.at(&weight); }
  const ResidentExperts& experts() const { return experts_; }

 private:
  std::vector<HostCalls::Call> list_calls(const Model& model, const DeviceWeights& weights);
  HostCalls::Call experts_call(const Model& model, int layer);

  cudaStream_t stream_;
  int least_streamed_;
  Stream copies_ = make_stream();
  HostWeights host_;
  Streamer streamer_;
  ResidentExperts experts_;
  std::map<const Projection*, int> numbers_;
  HostCalls calls_;

  std::set<int> on_host_;      // layers
  bool streams_ = false;       // this step
  std::set<SeqId> answering_;  // in the last step that was not streamed
};

}  // namespace pd::cuda

#pragma once

#include <vector>

#include "backends/cuda/host_weights.h"

namespace pd::cuda {

// Brings a layer's weights from the host into the pool. They are copied as they are on a second
// stream, while the layer before computes, and then repacked on the first.
class Streamer {
 public:
  // Throws Error if the pool is too small.
  Streamer(const DeviceWeights& weights, const HostWeights& host, cudaStream_t compute,
           cudaStream_t copies);

  // Starts the copy, unless that has been done.
  void fetch(int layer);
  // Work that is queued after this finds the layer's weights in their parts.
  void require(int layer);
  // Before the pool is put to another use.
  void forget();

 private:
  struct Piece {
    const Projection* weight = nullptr;
    int part = 0;
    std::span<const std::byte> bytes;
    std::size_t offset = 0;  // of its copy, in DeviceWeights::spare
    Event done;              // of the copy, and then of the repacking
  };
  std::vector<Piece> pieces_of(int layer) const;

  const DeviceWeights& weights_;
  const HostWeights& host_;
  cudaStream_t compute_;
  cudaStream_t copies_;
  int fetched_ = -1;
  int ready_ = -1;
  std::vector<Piece> pieces_;  // of the layer that was fetched last
};

}  // namespace pd::cuda

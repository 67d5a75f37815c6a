#include "backends/cuda/streamer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace pd::cuda {

Streamer::Streamer(const DeviceWeights& weights, const HostWeights& host, cudaStream_t compute,
                   cudaStream_t copies)
    : weights_(weights), host_(host), compute_(compute), copies_(copies) {
  for (int layer = 0; layer < std::ssize(weights.layers); ++layer) {
    for (const Piece& piece : pieces_of(layer)) {
      if (piece.offset + piece.bytes.size() > weights.spare.size())
        fail("the GPU has no room to stream layer {}; use --device cpu", layer);
    }
  }
}

std::vector<Streamer::Piece> Streamer::pieces_of(int layer) const {
  std::vector<Piece> pieces;
  std::size_t offset = 0;
  for (const Projection* weight : weights_.layers[layer].on_host()) {
    for (int part = 0; part < std::ssize(weight->parts); ++part) {
      const Range all = {0, static_cast<int>(weight->on_host[part].experts.size())};
      pieces.push_back({weight, part, host_.bytes_of(*weight, part, all), offset});
      offset += round_up(pieces.back().bytes.size(), kAlignment);
    }
  }
  return pieces;
}

void Streamer::fetch(int layer) {
  if (layer == fetched_) return;
  fetched_ = layer;
  const std::vector<Piece> before = std::exchange(pieces_, pieces_of(layer));
  if (before.empty()) check(cudaStreamWaitEvent(copies_, record(compute_).get()));
  // Each piece waits only for those that it overwrites, so the link need never rest.
  auto old = before.begin();
  for (Piece& piece : pieces_) {
    const bool is_last = &piece == &pieces_.back();
    for (; old != before.end() && (is_last || old->offset < piece.offset + piece.bytes.size());
         ++old)
      check(cudaStreamWaitEvent(copies_, old->done.get()));
    check(cudaMemcpyAsync(&weights_.spare[piece.offset], piece.bytes.data(), piece.bytes.size(),
                          cudaMemcpyHostToDevice, copies_));
    piece.done = record(copies_);
  }
}

void Streamer::require(int layer) {
  if (layer == ready_) return;
  fetch(layer);
  ready_ = layer;
  for (Piece& piece : pieces_) {
    check(cudaStreamWaitEvent(compute_, piece.done.get()));
    Repack recipe = host_.recipe(*piece.weight, piece.part);
    recipe.from = &weights_.spare[piece.offset];
    recipe.out = &weights_.pool[recipe.to.data - weights_.pool.data()];
    repack({compute_}, recipe, static_cast<int>(piece.bytes.size() / recipe.from_step));
    piece.done = record(compute_);
  }
}

void Streamer::forget() {
  if (!pieces_.empty()) check(cudaStreamWaitEvent(compute_, pieces_.back().done.get()));
  fetched_ = ready_ = -1;
  pieces_.clear();
}

}  // namespace pd::cuda

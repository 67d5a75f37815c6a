#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/cuda/kernels/batch.h"
#include "device/kv_pages.h"

namespace pd::cuda {

// An item, and where its things are.
struct Placed {
  const Item* item = nullptr;
  const KvPages::Sequence* memory = nullptr;
  Token* last_sample = nullptr;  // on the device
  Token* tokens = nullptr;       // [outputs], in pinned memory
  float* logits = nullptr;       // [outputs][vocab], likewise; null if not wanted
  int first_row = 0;             // these two are set by write_batch
  int first_output = 0;
};

// At least as much as write_batch writes.
std::size_t batch_bytes(std::span<const Placed> items);

// Writes both of a step's Batches and their arrays to `host`, with pointers that hold once the
// bytes have been copied to `device`. Returns how many there are.
std::size_t write_batch(std::span<Placed> items, int vocab, std::byte* host, std::byte* device);

}  // namespace pd::cuda

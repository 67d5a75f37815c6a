#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "base/buffer.h"
#include "base/numbers.h"
#include "base/types.h"

namespace pd {

// One layer's KV for a run of positions, in the one format that crosses between devices:
// the keys as [token][kv_head][head_dim], then the values likewise. Keys have been through their
// norm and RoPE, with pairs in half-split order as in Hugging Face files.
// A layer that keeps no KV still has slabs, of no width and no data, so all layers move alike.
struct KvSlab {
  int layer = 0;
  Range tokens;
  DType type = DType::kF16;
  int width = 0;  // the layer's ModelSpec::kv_width
  // Any host memory, so that a device can hand over the buffer it copied into. Copies share it.
  std::shared_ptr<std::byte> data;

  static KvSlab allocate(int layer, Range tokens, DType type, int width) {
    KvSlab slab = {layer, tokens, type, width, nullptr};
    const auto buffer = std::make_shared<Buffer>(slab.bytes());
    slab.data = {buffer, buffer->data()};
    return slab;
  }

  std::size_t row_bytes() const { return width * size_of(type); }
  std::size_t bytes() const { return 2 * row_bytes() * tokens.size(); }
  std::byte* key(int position) const {
    return data.get() + (position - tokens.begin) * row_bytes();
  }
  std::byte* value(int position) const { return key(position) + bytes() / 2; }
};

// Takes slabs in layer order, on the runner's thread. It must not block or call that runner.
using KvSink = std::function<void(KvSlab)>;

}  // namespace pd

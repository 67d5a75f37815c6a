#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "base/buffer.h"
#include "base/numbers.h"
#include "base/types.h"

namespace pd {

// Takes one layer through a run of positions, in the one format that crosses between devices. It
// has one of three things:
// - Their KV: the keys as [token][kv_head][head_dim], then the values likewise. Keys have been
//   through their norm and RoPE, with pairs in half-split order as in Hugging Face files.
// - A recurrent layer's state after the last of them, in f32.
// - Nothing, if the layer keeps nothing or the reader needs none of it. So all layers move alike.
struct KvSlab {
  int layer = 0;
  Range tokens;
  DType type = DType::kF16;
  int width = 0;  // with KV, the layer's ModelSpec::kv_width
  // Any host memory, so that a device can hand over the buffer it copied into. Copies share it.
  std::shared_ptr<std::byte> data;
  std::size_t state_size = 0;  // with a state, the layer's ModelSpec::state_size

  static KvSlab allocate(int layer, Range tokens, DType type, int width) {
    return KvSlab{layer, tokens, type, width}.allocated(type);
  }
  // The same shape with memory of its own, and with KV in `kv_type`.
  KvSlab allocated(DType kv_type) const {
    KvSlab slab = *this;
    slab.type = state_size > 0 ? DType::kF32 : kv_type;
    const auto buffer = std::make_shared<Buffer>(slab.bytes());
    slab.data = {buffer, buffer->data()};
    return slab;
  }

  bool is_blank() const { return width == 0 && state_size == 0; }
  std::size_t row_bytes() const { return width * size_of(type); }
  std::size_t bytes() const { return 2 * row_bytes() * tokens.size() + state_size * sizeof(float); }
  float* state() const { return reinterpret_cast<float*>(data.get()); }
  std::byte* key(int position) const {
    return data.get() + (position - tokens.begin) * row_bytes();
  }
  std::byte* value(int position) const { return key(position) + bytes() / 2; }
};

// Takes slabs in layer order, on the runner's thread. It must not block or call that runner.
using KvSink = std::function<void(KvSlab)>;

}  // namespace pd

#pragma once

#include <cstddef>
#include <vector>

#include "model/rope.h"

namespace pd {

// A decoder-only transformer with RMS norms and a gated SiLU MLP, described by its features.
// Back ends see this and never a family's name.
struct ModelSpec {
  static constexpr int kMaxHeadDim = 1024;

  int vocab = 0;
  int hidden = 0;
  int intermediate = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;  // divides heads
  int head_dim = 0;  // even
  int context = 0;   // positions the model was made for
  float norm_eps = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool qk_norm = false;      // an RMS norm on each query and key head, before RoPE
  std::vector<int> windows;  // [layers]: positions a token sees, its own included; 0 for all
  Rope rope;

  int q_dim() const { return heads * head_dim; }
  int kv_dim() const { return kv_heads * head_dim; }
  // The KV of one position, in all layers, at 16 bits.
  std::size_t position_bytes() const { return std::size_t{4} * layers * kv_dim(); }
  int group() const { return heads / kv_heads; }

  // The first position that `position` attends to.
  int first_visible(int layer, int position) const {
    return windows[layer] > 0 && position >= windows[layer] ? position - windows[layer] + 1 : 0;
  }

  // The numbers in the matrices of all layers, and in one embedding or output matrix.
  std::size_t layer_parameters() const;
  std::size_t embedding_parameters() const;
};

}  // namespace pd

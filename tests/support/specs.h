#pragma once

#include <vector>

#include "model/spec.h"

namespace pd::test {

struct PlainShape {
  int vocab = 0;
  int hidden = 0;
  int intermediate = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
};

// The plain transformer, with all layers alike.
inline ModelSpec plain_spec(const PlainShape& shape) {
  const LayerSpec layer = {AttentionSpec{shape.heads, shape.kv_heads, shape.head_dim},
                           MlpSpec{shape.intermediate}};
  return {.vocab = shape.vocab,
          .hidden = shape.hidden,
          .ropes = {Rope::plain(shape.head_dim, 10000)},
          .layers = std::vector(shape.layers, layer)};
}

inline std::vector<int> windows_of(const ModelSpec& spec) {
  std::vector<int> windows(spec.layers.size());
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    windows[layer] = spec.attention(layer).window;
  }
  return windows;
}

}  // namespace pd::test

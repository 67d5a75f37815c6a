#pragma once

#include <optional>

#include "model/config.h"
#include "model/gguf/settings.h"

namespace pd::gguf {

// The size of a layer's heads, and how positions enter them.
struct Heads {
  int size = 0;
  Rope rope;
  std::optional<ShortRope> short_rope;  // without its index
  QueryGrowth query_growth;
};

// Those of all layers, or of the full ones if the architecture has a local RoPE. YaRN may lengthen
// `context`.
Heads read_heads(Settings& settings, int usual_size, int& context);

// Those of the windowed layers, in an architecture that has a local RoPE.
Heads read_local_heads(Settings& settings, int usual_size);

}  // namespace pd::gguf

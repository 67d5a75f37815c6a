#pragma once

#include <optional>

#include "model/gguf/settings.h"
#include "model/spec.h"

namespace pd::gguf {

// A layer's mixer, unless it is plain attention. The spec must have its hidden size and its
// epsilon, and may gain a RoPE.
std::optional<Mixer> read_other_mixer(Settings& settings, int layer, ModelSpec& spec);

}  // namespace pd::gguf

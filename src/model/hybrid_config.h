#pragma once

#include <optional>

#include "model/family_keys.h"
#include "model/rope_config.h"

namespace pd {

// A layer's mixer, unless it is plain attention.
std::optional<Mixer> read_other_mixer(const FamilyKeys& keys, int layer, RopeReader& ropes);

// The family's table, changed where a key says that a tensor is absent or in another order.
TensorTable tensors_for(const FamilyKeys& keys);

}  // namespace pd

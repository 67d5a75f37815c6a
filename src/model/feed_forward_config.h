#pragma once

#include "model/family_keys.h"
#include "model/spec.h"

namespace pd {

Activation read_activation(const FamilyKeys& keys);

// `shares_kv` is whether the layer reads another's KV.
FeedForward read_feed_forward(const FamilyKeys& keys, int layer, bool shares_kv);

}  // namespace pd

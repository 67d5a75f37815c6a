#pragma once

#include "model/gguf/settings.h"
#include "model/spec.h"

namespace pd::gguf {

// Gives each of the spec's layers its feed-forward. A layer has experts if it has a router.
void read_feed_forwards(Settings& settings, ModelSpec& spec);

}  // namespace pd::gguf

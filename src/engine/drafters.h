#pragma once

#include "engine/devices.h"
#include "engine/engine.h"
#include "scheduler/drafts/drafter.h"

namespace pd {

// Loads what --draft and --draft-device ask for. `decoder` has loaded the target, as `worker`.
// Throws Error if a drafter that was asked for by name cannot be had.
Drafters load_drafters(OpenModel& target, const EngineOptions& options, const Placement& decoder,
                       const Worker& worker);

}  // namespace pd

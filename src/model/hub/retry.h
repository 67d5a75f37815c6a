#pragma once

#include <functional>

#include "model/hub/hub.h"

namespace pd::hub {

// Calls `action` until it gets past TransientError, a few times at most, and waits between tries
// for as long as the hub asks, up to settings.max_wait. `waiting` is called about once a second
// meanwhile, and may throw to stop.
void retry(
    const HubSettings& settings, const std::function<void()>& action,
    const std::function<void()>& waiting = [] {});

}  // namespace pd::hub

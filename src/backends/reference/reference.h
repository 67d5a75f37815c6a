#pragma once

#include <memory>

#include "device/backend.h"

namespace pd {

// Plain fp32 on one thread, with fp32 KV: slow, and the standard for the other back ends.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace pd

#pragma once

#include <string>

#include "base/json.h"
#include "model/spec.h"

namespace pd {

// Every setting that the model's arithmetic depends on, which leaves out only its context and its
// kv_type. Those that KV does not depend on are under "head". Whatever must tell models apart
// starts from this.
Json spec_identity(const ModelSpec& spec);

// The same on one line, to go into a key, and with the kv_type, which changes both speed and KV.
std::string spec_identity_text(const ModelSpec& spec);

}  // namespace pd

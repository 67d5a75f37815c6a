#pragma once

#include <string>

#include "base/json.h"
#include "model/model.h"

// Whether two machines hold the same model, so that one's KV is right for the other.
namespace pd::remote {

// The shape, the RoPE settings, and a sample of every tensor that KV depends on, as it is stored.
Json describe_model(const Model& model);

// The same for all processes on one machine, and tells nothing else of it.
std::string machine_id();

// The first difference that rounding cannot explain, or "". `theirs` may be any JSON.
std::string find_mismatch(const Json& ours, const Json& theirs);

}  // namespace pd::remote

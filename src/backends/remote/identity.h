#pragma once

#include <string>

#include "base/json.h"
#include "base/system.h"
#include "model/model.h"

// Whether two machines hold the same model, so that one's KV is right for the other.
namespace pd::remote {

// The spec, and for each tensor that KV depends on, its hashes, some values and
// the precision that it is used at. This reads all the weights, so keep the result.
Json describe_model(const Model& model, int threads = usable_cores());

// The same for all processes on one machine, and tells nothing else of it.
std::string machine_id();

// Why their KV will not do for us, and the remedy; or "". Their weights must be ours but for the
// rounding to another type, and neither they nor their KV coarser unless that is allowed. `theirs`
// may be any JSON.
std::string find_mismatch(const Json& ours, const Json& theirs, bool allow_coarser = false);

}  // namespace pd::remote

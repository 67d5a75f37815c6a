#pragma once

#include <string>

#include "base/json.h"
#include "model/model.h"

// The `weights` of a model's description; docs/internals/kv-protocol.md gives its keys and the
// rules.
namespace pd::remote {

// A copy may lack the embedding's rows past these, as Gemma 3's GGUF files do. They are described
// apart, and compared only if both sides have them.
int rows_that_all_keep(int vocab);

Json describe_weights(const Model& model, int threads);

// Both give a cause and a remedy, or "", and throw Json::exception if `theirs` is malformed.
std::string find_other_weights(const Json& ours, const Json& theirs);
std::string find_coarser_weights(const Json& ours, const Json& theirs);

}  // namespace pd::remote

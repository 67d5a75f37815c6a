#pragma once

#include <vector>

#include "model/config.h"
#include "model/hub/hub.h"
#include "model/hub/repository.h"

// Judges weights that are still on the hub. Only their headers are fetched, and the usual readers
// go over stand-ins made from those, so a refusal is the one that loading would give.
namespace pd::hub {

// Throws Error unless these safetensors files have every tensor of `spec`, in a type that we read.
void preflight_safetensors(Repository& repository, const std::vector<RemoteFile>& files,
                           const Config& config, const HubSettings& settings);

// Throws Error unless the parts of this GGUF model, or the first for a tokenizer, serve for `use`.
void preflight_gguf(Repository& repository, const std::vector<RemoteFile>& parts, ModelFiles use,
                    const TextCheck& check_text, const HubSettings& settings);

}  // namespace pd::hub

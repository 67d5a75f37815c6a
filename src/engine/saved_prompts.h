#pragma once

#include "engine/options.h"
#include "scheduler/saved/options.h"

namespace pd {

// Makes the folder, if one is named. Throws Error if it cannot be used.
void check_cache_dir(const EngineOptions& options);

// The first time that a folder meets a model's files, this reads all the weights. Throws Error.
saved::Options saving_for(const Model& model, const EngineOptions& options);

}  // namespace pd

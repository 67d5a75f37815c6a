#pragma once

#include <filesystem>
#include <memory>

#include "model/tensor_source.h"

namespace pd {

// Maps a folder's model.safetensors, or the shards that model.safetensors.index.json lists, and
// checks every header against its file. No tensor is read. Throws Error naming the file at fault.
// A matrix that MLX has quantised comes back quantised.
std::unique_ptr<TensorSource> open_safetensors(const std::filesystem::path& folder);

}  // namespace pd

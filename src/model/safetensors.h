#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "model/tensor_source.h"

namespace pd {

// Maps a folder's model.safetensors, or the shards that model.safetensors.index.json lists, and
// checks every header against its file. No tensor is read. Throws Error naming the file at fault.
// A quantised matrix comes back quantised, under the name that it has when it is not. Its shape is
// then always [out, in], or [experts, out, in].
std::unique_ptr<TensorSource> open_safetensors(const std::filesystem::path& folder);

// The same for these files of the folder, without its config.json: enough to check the tensors.
std::unique_ptr<TensorSource> open_safetensors(const std::filesystem::path& folder,
                                               const std::set<std::string>& names,
                                               const MapFile& map = map_file);

// Whether a file's first bytes have its whole header, or show that it has none.
bool holds_safetensors_header(std::string_view head);

}  // namespace pd

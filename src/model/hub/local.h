#pragma once

#include <filesystem>

#include "model/hub/hub.h"

// What a user may mean by a path that exists.
namespace pd::hub {

// Throws Error unless the file is named or begins as a GGUF file is.
void require_gguf(const std::filesystem::path& file);

// Throws Error, naming a GGUF file in `folder`, if it has one and lacks the wanted `files`.
void refuse_gguf_folder(const std::filesystem::path& folder, ModelFiles files);

}  // namespace pd::hub

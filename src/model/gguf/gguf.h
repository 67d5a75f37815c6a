#pragma once

#include <filesystem>
#include <memory>

#include "model/config.h"
#include "model/tensor_source.h"

// A model in a GGUF file. `path` may be any part of a split one. Errors name the file.
namespace pd::gguf {

// A model is a folder or a GGUF file, whatever its name.
inline bool is_file(const std::filesystem::path& model) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(model, ignored);
}

// Refuses by name an architecture or a key that ModelSpec cannot express.
Config read_config(const std::filesystem::path& path, const MapFile& map = map_file);

// Where these files keep each role.
const TensorTable& tensor_names();

// Maps the tensors, under their own names. `spec` is the file's own.
std::unique_ptr<TensorSource> open_tensors(const std::filesystem::path& path, const ModelSpec& spec,
                                           int threads = 1, const MapFile& map = map_file);

}  // namespace pd::gguf

#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "model/hub/hub.h"

// What the Hugging Face cache holds, whichever program downloaded it. Nothing here uses the
// network.
namespace pd {

// A GGUF model, as "owner/name:TAG", or all else of a repository, as "owner/name".
struct StoredModel {
  std::string name;
  std::uint64_t bytes = 0;
  std::filesystem::path path;  // as find_model gives it; empty if a file is missing or truncated

  std::filesystem::path repository;
  std::vector<std::filesystem::path> files;  // in the snapshots, of every revision
  std::vector<std::filesystem::path> blobs;  // that no other model uses

  // Whether a path that find_model once gave was this model's.
  bool was_at(const std::filesystem::path& place) const;
};

// By name. What cannot be read counts as absent.
std::vector<StoredModel> stored_models(const HubSettings& settings);

// Deletes the model's files, and its repository's folder if no other file is left. Throws Error,
// before anything is deleted if a download into that repository is under way.
void remove_stored(const StoredModel& model, const HubSettings& settings);

}  // namespace pd

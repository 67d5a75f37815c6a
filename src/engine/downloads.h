#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "model/hub/stored.h"

// What takes room on the disk for the user's models: what `list` shows and `rm` deletes.
namespace pd {

// A model from the hub with its Core ML exports, or an export of any other model.
struct Download {
  std::string name;
  std::optional<StoredModel> model;
  std::vector<std::filesystem::path> exports;
  std::uint64_t export_bytes = 0;
  std::filesystem::path export_of;  // without a model; empty if that is not known

  std::uint64_t bytes() const { return export_bytes + (model ? model->bytes : 0); }
};

std::vector<Download> list_downloads(const HubSettings& settings);

// Why the model cannot run, as far as its settings show; or "".
std::string obstacle_to(const StoredModel& model);

// Throws as remove_stored does.
void remove_download(const Download& download, const HubSettings& settings);

}  // namespace pd

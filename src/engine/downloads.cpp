#include "engine/downloads.h"

#include <algorithm>

#include "backends/coreml/export.h"
#include "base/error.h"
#include "model/config.h"

namespace pd {

std::vector<Download> list_downloads(const HubSettings& settings) {
  std::vector<Download> all;
  for (const StoredModel& model : stored_models(settings)) all.push_back({model.name, model});
  for (const coreml::StoredExport& one : coreml::stored_exports()) {
    auto owner = std::ranges::find_if(all, [&](const Download& download) {
      return download.model && download.model->was_at(one.model);
    });
    if (owner == all.end()) {
      owner = all.insert(owner, {.name = "export:" + one.folder.filename().string().substr(0, 12),
                                 .export_of = one.model});
    }
    owner->exports.push_back(one.folder);
    owner->export_bytes += one.bytes;
  }
  return all;
}

std::string obstacle_to(const StoredModel& model) {
  if (model.path.empty()) return "it is not a whole safetensors or GGUF model";
  try {
    read_config(model.path);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void remove_download(const Download& download, const HubSettings& settings) {
  if (download.model) remove_stored(*download.model, settings);
  for (const std::filesystem::path& folder : download.exports) {
    std::error_code error;
    std::filesystem::remove_all(folder, error);
    if (error) fail("cannot delete {}: {}", folder.string(), error.message());
  }
}

}  // namespace pd

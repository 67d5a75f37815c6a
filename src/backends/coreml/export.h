#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "backends/coreml/layout.h"
#include "backends/coreml/options.h"
#include "model/model.h"

// Writing a model as Core ML packages. Everything here throws UsageError for an option out of
// range, and Error for a weight beyond f16 or a fault of the disk.
namespace pd::coreml {

// Goes up whenever the same model and options would give other bytes.
inline constexpr int kExportVersion = 2;

struct Export {
  std::filesystem::path folder;
  std::vector<std::filesystem::path> packages;  // one for each of layout.packages
  std::uint64_t bytes = 0;                      // of all files in the packages
  Layout layout;
};

// What Export::bytes will be. Reads no matrix.
std::uint64_t export_bytes(const Model& model, const ExportOptions& options);

// The memory that the Neural Engine needs: the weights, and the past KV of every function.
std::uint64_t resident_bytes(const Model& model, const ExportOptions& options);

// Writes the packages and export.json under a temporary name, then renames that to `folder`.
// `folder` may be missing, empty, or hold an unchanged export and nothing else, at any depth.
// reports.progress may throw to stop the export, which then leaves nothing behind.
Export write_export(const Model& model, const ExportOptions& options,
                    const std::filesystem::path& folder, const CoreMlReports& reports = {});

// The model's export in the cache, written first if it is missing or damaged. Threads and
// processes may share a cache. Other files may be kept in the entry's folder; they go with it.
Export cached_export(const Model& model, const CoreMlOptions& options);

struct StoredExport {
  std::filesystem::path folder;
  std::filesystem::path model;  // Model::path of the last to use it; empty if that is not known
  std::uint64_t bytes = 0;      // with what Core ML has compiled there
};

// Those in the user's cache folder, of every version.
std::vector<StoredExport> stored_exports();

}  // namespace pd::coreml

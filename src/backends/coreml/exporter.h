#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "backends/coreml/export.h"
#include "backends/coreml/package/writer.h"

namespace pd::coreml {

// One model's packages under one set of options: what write_export and cached_export share.
// Functions throw Error or std::filesystem::filesystem_error.
class Exporter {
 public:
  // `model` must outlive this.
  Exporter(const Model& model, const ExportOptions& options);

  // What the export is once it lies in `folder`.
  Export at(const std::filesystem::path& folder) const;
  // Creates `folder` and fills it, after checking that there is room for so many copies.
  void write(const std::filesystem::path& folder, const CoreMlReports& reports,
             int copies = 1) const;
  // Whether `folder` holds this export with every byte as it was written. Never throws Error.
  bool intact(const std::filesystem::path& folder) const;
  // Changes whenever one of its files there does, and reads none of them.
  std::string stamp(const std::filesystem::path& folder) const;
  // The manifest's account of the version and the options.
  std::string settings() const;

 private:
  void warn_of_limits(const CoreMlReports& reports) const;
  std::string manifest(const std::filesystem::path& folder) const;

  Layout layout_;
  std::vector<Draft> drafts_;
  std::uint64_t bytes_ = 0;
};

}  // namespace pd::coreml

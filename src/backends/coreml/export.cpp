#include "backends/coreml/export.h"

#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <array>

#include "backends/coreml/exporter.h"
#include "backends/coreml/graph/graph.h"
#include "backends/coreml/package/format.h"
#include "backends/coreml/staging.h"
#include "base/error.h"
#include "base/files.h"
#include "base/mapped_file.h"
#include "base/system.h"

namespace pd::coreml {
namespace {

namespace fs = std::filesystem;

constexpr const char* kExportFile = "export.json";
constexpr std::string_view kSignature = "{\n  \"format\": \"pd-engine-coreml\",\n";
constexpr std::array kPackageFiles = {kManifestFile, kModelFile, kWeightFile};

std::string package_name(Range layers) {
  return fmt::format("layers-{:03}-{:03}.mlpackage", layers.begin, layers.end - 1);
}

std::uint64_t checksum(const fs::path& package) {
  std::uint64_t sum = 0;
  for (const char* name : kPackageFiles) {
    const MappedFile file(package / name);
    sum = XXH3_64bits_withSeed(file.bytes().data(), file.bytes().size(), sum);
    file.check();
  }
  return sum;
}

[[noreturn]] void refuse_entry(const fs::path& folder, const fs::path& entry) {
  fail("{} holds {}, which is not part of an export; export to a new or empty folder",
       folder.string(), entry.lexically_relative(folder).string());
}

bool is_finder_note(const fs::directory_entry& entry) {
  return entry.path().filename() == ".DS_Store" && fs::is_regular_file(entry.symlink_status());
}

// Throws unless the package holds only what we write, with the checksum that `record` gives.
void check_package(const fs::path& folder, const fs::path& package, std::string_view record) {
  int files = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(package)) {
    if (is_finder_note(entry)) continue;
    const std::string name = entry.path().lexically_relative(package).string();
    const fs::file_status status = entry.symlink_status();
    const auto accounts_for_it = [&](std::string_view ours) {
      return fs::is_directory(status) ? ours.starts_with(name + "/")
                                      : fs::is_regular_file(status) && ours == name;
    };
    if (std::ranges::none_of(kPackageFiles, accounts_for_it)) refuse_entry(folder, entry.path());
    files += fs::is_regular_file(status);
  }
  if (files == kPackageFiles.size() &&
      record.find(fmt::format("\"{:016x}\"", checksum(package))) == std::string_view::npos) {
    fail("{} has changed since it was exported; delete it, or export to a new or empty folder",
         package.string());
  }
}

// Throws unless deleting `folder` would lose nothing but an export.
void check_replaceable(const fs::path& folder) {
  if (!fs::exists(fs::symlink_status(folder))) return;
  if (!fs::is_directory(folder))
    fail("{} is not a folder; export to a new or empty one", folder.string());
  const fs::path manifest = folder / kExportFile;
  const std::string listed =
      fs::is_regular_file(fs::symlink_status(manifest)) ? read_file(manifest) : "";
  const bool ours = listed.starts_with(kSignature);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (is_finder_note(entry) || (ours && name == kExportFile)) continue;
    const std::size_t at = listed.find(fmt::format("\"path\": \"{}\"", name));
    if (!ours || at == std::string::npos || !fs::is_directory(entry.symlink_status())) {
      refuse_entry(folder, entry.path());
    }
    check_package(folder, entry.path(), listed.substr(at, listed.find('}', at) - at));
  }
}

}  // namespace

Exporter::Exporter(const Model& model, const ExportOptions& options)
    : layout_(make_layout(model, options)) {
  try {
    for (const Range layers : layout_.packages) {
      bytes_ += drafts_.emplace_back(draft_package(model, layout_, layers)).bytes();
    }
  } catch (const Error& error) {
    fail("cannot export for Core ML with a chunk of {} and a context of {}: {}", layout_.chunk,
         layout_.context, error.what());
  }
}

Export Exporter::at(const fs::path& folder) const {
  Export result = {.folder = folder, .bytes = bytes_, .layout = layout_};
  for (const Range layers : layout_.packages)
    result.packages.push_back(folder / package_name(layers));
  return result;
}

std::string Exporter::settings() const {
  return fmt::format(
      "  \"version\": {},\n  \"chunk\": {},\n  \"context\": {},\n  \"past\": {},\n  \"pasts\": "
      "{},\n"
      "  \"layers_per_package\": {},\n  \"weights\": \"{}\",\n  \"attention\": \"{}\",\n"
      "  \"hidden_scale\": {},\n",
      kExportVersion, layout_.chunk, layout_.context, layout_.pasts.back(), layout_.pasts,
      layout_.layers_per_package, layout_.weights_name(),
      layout_.head_by_head() ? "head" : "grouped", layout_.hidden_scale);
}

std::string Exporter::manifest(const fs::path& folder) const {
  std::string packages;
  for (const Range layers : layout_.packages) {
    const std::string name = package_name(layers);
    packages += fmt::format(R"({}    {{"path": "{}", "layers": [{}, {}], "xxh3": "{:016x}"}})",
                            packages.empty() ? "" : ",\n", name, layers.begin, layers.end,
                            checksum(folder / name));
  }
  return fmt::format("{}{}  \"bytes\": {},\n  \"packages\": [\n{}\n  ]\n}}\n", kSignature,
                     settings(), bytes_, packages);
}

std::string Exporter::stamp(const fs::path& folder) const {
  std::string stamps = file_stamp(folder / kExportFile);
  for (const Range layers : layout_.packages) {
    for (const char* name : kPackageFiles)
      stamps += file_stamp(folder / package_name(layers) / name);
  }
  return stamps;
}

bool Exporter::intact(const fs::path& folder) const {
  try {
    return read_file(folder / kExportFile) == manifest(folder);
  } catch (const Error&) {
    return false;
  }
}

void Exporter::warn_of_limits(const CoreMlReports& reports) const {
  int longest = 0;
  for (const Draft& draft : drafts_) {
    for (const Op& op : draft.functions.back().ops) {
      for (const int size : op.output.type.shape) longest = std::max(longest, size);
    }
  }
  if (longest > kMaxAxis) {
    reports.warn(
        fmt::format("the export has an axis of {}, over the Neural Engine's limit of {}, so Core "
                    "ML may run part of it on the CPU",
                    longest, kMaxAxis));
  }
  if (layout_.chunk % kRowElements != 0) {
    reports.warn(
        fmt::format("a chunk of {} tokens wastes work on the Neural Engine; use a multiple of {}",
                    layout_.chunk, kRowElements));
  }
}

void Exporter::write(const fs::path& folder, const CoreMlReports& reports, int copies) const {
  warn_of_limits(reports);
  fs::create_directories(folder);
  if (const std::uintmax_t free = fs::space(folder).available; free < copies * bytes_) {
    fail("the Core ML export needs {} of disk{}, but only {} is free at {}; free some space",
         format_bytes(copies * bytes_), copies > 1 ? " with its compiled forms" : "",
         format_bytes(free), folder.string());
  }
  std::uint64_t done = 0;
  reports.progress(done, bytes_);
  for (std::size_t i = 0; i < drafts_.size(); ++i) {
    write_package(drafts_[i], folder / package_name(layout_.packages[i]),
                  [&](std::uint64_t bytes) { reports.progress(done += bytes, bytes_); });
  }
  write_file(folder / kExportFile, manifest(folder));
}

std::uint64_t export_bytes(const Model& model, const ExportOptions& options) {
  return Exporter(model, options).at({}).bytes;
}

std::uint64_t resident_bytes(const Model& model, const ExportOptions& options) {
  const Layout layout = make_layout(model, options);
  std::uint64_t bytes = 0;
  for (const Range layers : layout.packages) {
    const Draft draft = draft_package(model, layout, layers);
    bytes += draft.weight_file_bytes();
    for (const Program& function : draft.functions) {
      for (const Variable& input : function.inputs) bytes += bytes_of(input.type);
    }
  }
  return bytes;
}

Export write_export(const Model& model, const ExportOptions& options, const fs::path& folder,
                    const CoreMlReports& reports) {
  if (folder.empty()) fail<UsageError>("the export's folder has no name; give one");
  const Exporter exporter(model, options);
  try {
    fs::path target = fs::weakly_canonical(fs::absolute(folder));
    if (!target.has_filename()) target = target.parent_path();
    check_replaceable(target);
    Staging staging(target, [&] { reports.progress(0, exporter.at(target).bytes); });
    exporter.write(staging.folder(), reports);
    model.check_files();
    check_replaceable(target);  // again, since writing takes a while
    staging.commit();
    return exporter.at(target);
  } catch (const fs::filesystem_error& error) {
    fail("cannot export to {}: {}", folder.string(), error.code().message());
  }
}

}  // namespace pd::coreml

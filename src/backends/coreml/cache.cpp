#include <xxhash.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "backends/coreml/export.h"
#include "backends/coreml/exporter.h"
#include "backends/coreml/staging.h"
#include "base/error.h"
#include "base/files.h"
#include "base/system.h"
#include "model/spec_identity.h"

namespace pd::coreml {
namespace {

// Packages keep KV in f16 whatever the decoder does, so both types share them.
std::string shape_key(const ModelSpec& spec) { return spec_identity(spec).dump(); }

std::uint64_t hash_codes(const Matrix& matrix) {
  CodedRow row(matrix.quantised->scheme(), matrix.cols);
  std::uint64_t hash = row.scheme.zero();
  const auto add = [&](const auto& part) {
    hash = XXH3_64bits_withSeed(part.data(), part.size(), hash);
  };
  for (int index = 0; index < matrix.rows; ++index) {
    matrix.quantised->decode(index, row);
    add(row.codes);
    add(row.scales);
    add(row.mins);
    add(row.group_scales);
    add(row.group_mins);
  }
  return hash;
}

namespace fs = std::filesystem;

constexpr const char* kStampFile = "stamp.txt";
constexpr const char* kSourceFile = "source.txt";

std::string digest(const std::string& text) {
  const XXH128_hash_t key = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", key.high64, key.low64);
}

fs::path folder_of(int version, const fs::path& cache) {
  return cache / fmt::format("coreml-v{}", version);
}

// Notes only save time, so one that cannot be read or written is no fault.
std::string read_note(const fs::path& path) {
  try {
    return read_file(path);
  } catch (const Error&) {
    return "";
  }
}

void write_note(const fs::path& path, const std::string& text) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  try {
    write_file(path, text);
  } catch (const Error&) {
    return;
  }
}

// Covers all weights that go into the packages. The embedding stays on the host.
std::string hash_weights(const Model& model) {
  std::string summary;
  const auto add = [&](const void* data, std::size_t bytes, DType type) {
    const XXH128_hash_t hash = XXH3_128bits(data, bytes);
    summary += fmt::format(" {}:{:x}:{:x}", name_of(type), hash.high64, hash.low64);
  };
  add(model.input_norm.data(), model.input_norm.size() * sizeof(float), DType::kF32);
  for (const LayerWeights& w : model.layers) {
    add(&w.scale, sizeof(w.scale), DType::kF32);
    for (const Matrix* matrix : w.matrices()) {
      if (matrix->quantised) {
        const std::uint64_t hash = hash_codes(*matrix);
        add(&hash, sizeof(hash), matrix->type);
      } else {
        add(matrix->data, matrix->bytes(), matrix->type);
      }
    }
    for (const std::vector<float>* vector : w.vectors()) {
      add(vector->data(), vector->size() * sizeof(float), DType::kF32);
    }
  }
  return digest(summary);
}

// The same, from a note if these very files have been hashed before, and read in the same way.
std::string weights_key(const Model& model, const fs::path& notes) {
  std::string stamp = model.source ? model.source->stamp() : "";
  if (stamp.empty()) return hash_weights(model);
  stamp += shape_key(model.spec);
  for (const LayerWeights& w : model.layers) {
    for (const Matrix* matrix : w.matrices()) stamp += matrix->type_name();
  }
  const fs::path note = notes / digest(stamp);
  std::string key = read_note(note);
  if (key.size() != note.filename().string().size()) {
    key = hash_weights(model);
    model.check_files();
    write_note(note, key);
  }
  return key;
}

// Reads the packages only if they have been touched since they were last found whole.
bool is_whole(const Exporter& exporter, const fs::path& folder) {
  const std::string stamp = exporter.stamp(folder);
  if (stamp == read_note(folder / kStampFile)) return true;
  if (!exporter.intact(folder)) return false;
  write_note(folder / kStampFile, stamp);
  return true;
}

void write_entry(const Model& model, const Exporter& exporter, const Export& entry,
                 const CoreMlOptions& options) {
  const CoreMlReports& reports = options.reports;
  bool waited = false;
  Staging staging(entry.folder, [&] {
    if (!std::exchange(waited, true))
      reports.info("waiting for another Core ML export of this model");
    reports.progress(0, entry.bytes);
  });
  if (is_whole(exporter, entry.folder)) {
    if (waited) reports.progress(entry.bytes, entry.bytes);
    return;
  }
  if (fs::exists(entry.folder)) {
    reports.warn(fmt::format("the Core ML export in {} is damaged, and is being replaced",
                             entry.folder.string()));
    fs::remove_all(entry.folder);
  }
  Staging::sweep(entry.folder.parent_path());
  std::error_code ignored;
  for (int version = 1; version < kExportVersion; ++version)
    fs::remove_all(folder_of(version, entry.folder.parent_path().parent_path()), ignored);
  reports.info(fmt::format("exporting the model for Core ML, once: {} of disk in {}",
                           format_bytes(entry.bytes), entry.folder.string()));
  exporter.write(staging.folder(), reports, options.disk_copies);
  model.check_files();  // or other weights would be kept for good under this model's key
  write_note(staging.folder() / kStampFile, exporter.stamp(staging.folder()));
  staging.commit();
}

}  // namespace

Export cached_export(const Model& model, const CoreMlOptions& options) {
  const Exporter exporter(model, options.shape);
  const fs::path cache = options.cache.empty() ? fs::path(cache_folder()) : options.cache;
  try {
    const fs::path entries = folder_of(kExportVersion, fs::absolute(cache));
    const std::string weights = weights_key(model, entries / "hashes");
    Export entry =
        exporter.at(entries / digest(exporter.settings() + shape_key(model.spec) + weights));
    model.check_files();
    if (!is_whole(exporter, entry.folder)) {
      if (!options.may_export) fail("the model has not been exported; run once with --prefill ane");
      write_entry(model, exporter, entry, options);
    }
    if (read_note(entry.folder / kSourceFile) != model.path.string())
      write_note(entry.folder / kSourceFile, model.path.string());
    return entry;
  } catch (const fs::filesystem_error& error) {
    fail("cannot use the Core ML cache in {}: {}; set XDG_CACHE_HOME to a writable folder",
         cache.string(), error.code().message());
  }
}

std::vector<StoredExport> stored_exports() {
  fs::path cache;
  try {
    cache = cache_folder();
  } catch (const Error&) {
    return {};  // with no home, none was ever written
  }
  std::vector<StoredExport> found;
  for (int version = 1; version <= kExportVersion; ++version) {
    for (const fs::path& folder : entries_of(folder_of(version, cache))) {
      if (folder.filename().string().size() != digest("").size()) continue;
      StoredExport& one = found.emplace_back(StoredExport{folder, read_note(folder / kSourceFile)});
      std::error_code error;
      for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
           entry.increment(error)) {
        if (entry->is_regular_file(error)) one.bytes += entry->file_size(error);
      }
    }
  }
  return found;
}

}  // namespace pd::coreml

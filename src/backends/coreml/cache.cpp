#include <xxhash.h>

#include <utility>

#include "backends/coreml/export.h"
#include "backends/coreml/exporter.h"
#include "backends/coreml/staging.h"
#include "base/error.h"
#include "base/system.h"
#include "model/spec_identity.h"

namespace pd::coreml {
namespace {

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

// Covers all that goes into the packages. The embedding stays on the host.
std::string cache_key(const Model& model, const std::string& settings) {
  std::string summary = settings + spec_identity_text(model.spec);
  const auto add = [&](const void* data, std::size_t bytes, DType type) {
    const XXH128_hash_t hash = XXH3_128bits(data, bytes);
    summary += fmt::format(" {}:{:x}:{:x}", name_of(type), hash.high64, hash.low64);
  };
  for (const LayerWeights& w : model.layers) {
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
  const XXH128_hash_t key = XXH3_128bits(summary.data(), summary.size());
  return fmt::format("{:016x}{:016x}", key.high64, key.low64);
}

void write_entry(const Model& model, const Exporter& exporter, const Export& entry,
                 const CoreMlReports& reports) {
  bool waited = false;
  Staging staging(entry.folder, [&] {
    if (!std::exchange(waited, true))
      reports.info("waiting for another Core ML export of this model");
    reports.progress(0, entry.bytes);
  });
  if (exporter.intact(entry.folder)) {
    if (waited) reports.progress(entry.bytes, entry.bytes);
    return;
  }
  if (fs::exists(entry.folder)) {
    reports.warn(fmt::format("the Core ML export in {} is damaged, and is being replaced",
                             entry.folder.string()));
    fs::remove_all(entry.folder);
  }
  Staging::sweep(entry.folder.parent_path());
  reports.info(fmt::format("exporting the model for Core ML, once: {} of disk in {}",
                           format_bytes(entry.bytes), entry.folder.string()));
  exporter.write(staging.folder(), reports);
  model.check_files();  // or other weights would be kept for good under this model's key
  staging.commit();
}

}  // namespace

Export cached_export(const Model& model, const CoreMlOptions& options) {
  const Exporter exporter(model, options.shape);
  const fs::path cache = options.cache.empty() ? fs::path(cache_folder()) : options.cache;
  try {
    Export entry = exporter.at(fs::absolute(cache) / fmt::format("coreml-v{}", kExportVersion) /
                               cache_key(model, exporter.settings()));
    model.check_files();
    if (exporter.intact(entry.folder)) return entry;
    if (!options.may_export) fail("the model has not been exported; run once with --prefill ane");
    write_entry(model, exporter, entry, options.reports);
    return entry;
  } catch (const fs::filesystem_error& error) {
    fail("cannot use the Core ML cache in {}: {}; set XDG_CACHE_HOME to a writable folder",
         cache.string(), error.code().message());
  }
}

}  // namespace pd::coreml

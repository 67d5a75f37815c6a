#include "engine/saved_prompts.h"

#include <xxhash.h>

#include <array>
#include <nlohmann/json.hpp>

#include "backends/remote/identity.h"
#include "base/error.h"
#include "engine/version.h"
#include "model/spec_identity.h"
#include "scheduler/saved/folder.h"

namespace pd {
namespace {

constexpr std::size_t kDigestSize = 32;

std::string digest_of(const std::string& text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

// All but the weights' values. Another build may compute otherwise, and so may a device that is
// allowed to be coarser. The rest differ only by rounding, as in any handoff.
std::string settings_behind_kv(const Model& model, const EngineOptions& options) {
  std::string types = model.embedding.type_name() + " " + model.input_table.type_name();
  for (const LayerWeights& layer : model.layers) {
    for (const Matrix* matrix : layer.matrices()) types += " " + matrix->type_name();
  }
  return Json::array({version(), commit(), spec_identity(model.spec), model.spec.kv_type, types,
                      options.remote.q8, options.remote.allow_coarser,
                      options.core_ml.shape.weights_name()})
      .dump();
}

// A note in the folder spares later processes the reading, while the model's files stay as they
// are.
std::string identity_in(saved::Folder& folder, const Model& model, const EngineOptions& options) {
  const std::string settings = settings_behind_kv(model, options);
  const std::string stamp = model.source ? model.source->stamp() : "";
  const std::string stem = "model-" + digest_of(settings + stamp);
  const auto note_of = [&](const std::string& identity) {
    return identity + digest_of(stem + identity);
  };
  std::string note(2 * kDigestSize, '\0');
  if (const auto file = folder.open(stem); file && file->read(0, note.data(), note.size()) &&
                                           note == note_of(note.substr(0, kDigestSize))) {
    folder.keep(stem);
    return note.substr(0, kDigestSize);
  }

  std::string identity = read_checked(model, [&] {
    return digest_of(settings + remote::describe_model(model, options.thread_count()).dump());
  });
  if (stamp.empty()) return identity;
  try {
    note = note_of(identity);
    saved::Folder::Writer writer(folder);
    writer.append(std::array{std::as_bytes(std::span(note))});
    writer.finish(stem);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): saving a prompt will report the cause
  }
  return identity;
}

}  // namespace

void check_cache_dir(const EngineOptions& options) {
  if (!options.cache_dir.empty()) const saved::Folder folder(options.cache_dir, 0);
}

saved::Options saving_for(const Model& model, const EngineOptions& options) {
  if (options.cache_dir.empty() || model.spec.embeds) return {};
  const std::size_t limit = options.cache_dir_bytes.value_or(saved::kDefaultLimit);
  saved::Folder folder(options.cache_dir, limit);
  return {.folder = std::filesystem::absolute(options.cache_dir),
          .limit = limit,
          .identity = identity_in(folder, model, options),
          .warn = options.warn};
}

}  // namespace pd

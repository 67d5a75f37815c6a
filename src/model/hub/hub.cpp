#include "model/hub/hub.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/error.h"
#include "model/hub/cache.h"
#include "model/hub/download.h"
#include "model/hub/names.h"
#include "model/hub/repository.h"

namespace pd {
namespace hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr std::string_view kTemplateFolder = "additional_chat_templates/";

bool is_named_template(std::string_view name) {
  return name.starts_with(kTemplateFolder) && name.ends_with(".jinja") &&
         is_plain_name(name.substr(kTemplateFolder.size()));
}

// The files of a repository that are wanted, bar the shards, which only the index can name.
// Those that the model cannot do without are among them even if `listing` lacks them.
std::vector<std::string> choose(ModelFiles files, const FileNames& listing) {
  std::vector<std::string> chosen;
  const auto add = [&](const char* name, bool required = false) {
    if (required || listing.contains(name)) chosen.emplace_back(name);
  };
  add("tokenizer.json", files != ModelFiles::kConfig);  // Random weights need no vocabulary.
  add("tokenizer_config.json");
  add("special_tokens_map.json");
  add("chat_template.jinja");
  add("chat_template.json");
  std::copy_if(listing.begin(), listing.end(), std::back_inserter(chosen), is_named_template);
  if (files == ModelFiles::kTokenizer) return chosen;
  add("config.json", true);
  add("generation_config.json");
  if (files == ModelFiles::kConfig) return chosen;
  add(listing.contains(kIndex) && !listing.contains(kWeights) ? kIndex : kWeights, true);
  return chosen;
}

// A wanted file that the snapshot lacks, if there is one.
std::optional<std::string> first_missing(const Cache& cache, const std::string& commit,
                                         const std::vector<std::string>& wanted) {
  for (const std::string& name : wanted) {
    if (!cache.has(commit, name)) return name;
  }
  if (wanted.back() != kIndex) return std::nullopt;
  for (const std::string& shard : read_shard_names(cache.snapshot(commit) / kIndex)) {
    if (!cache.has(commit, shard)) return shard;
  }
  return std::nullopt;
}

// What the cache can offer without the network.
struct Cached {
  std::optional<fs::path> snapshot;
  // Some Python tools note no list of files. A snapshot of theirs that has all the required files
  // may still lack, say, a chat template, which only the hub can tell.
  bool surely_whole = false;
  std::string missing;  // for an incomplete snapshot, one file that it lacks
};

Cached look_in(const std::vector<Cache>& caches, ModelFiles files) {
  Cached best;
  for (const Cache& cache : caches) {
    const std::optional<std::string> commit = cache.main_commit();
    if (!commit) continue;
    const std::optional<FileNames> listing = cache.listing(*commit);
    FileNames presumed = {"tokenizer_config.json"};
    if (cache.has(*commit, kIndex) && !cache.has(*commit, kWeights)) presumed.insert(kIndex);
    if (auto missing = first_missing(cache, *commit, choose(files, listing.value_or(presumed)))) {
      best.missing = std::move(*missing);
    } else if (listing) {
      return {.snapshot = cache.snapshot(*commit), .surely_whole = true};
    } else if (!best.snapshot) {
      best.snapshot = cache.snapshot(*commit);
    }
  }
  return best;
}

void require_listed(const std::string& id, const std::vector<std::string>& wanted,
                    const FileNames& listing) {
  if (wanted.back() == kWeights && !listing.contains(kWeights)) {
    fail(
        "{} has no model.safetensors or index of shards, and other formats (.bin, GGUF, ONNX) are "
        "not supported; choose a safetensors release of the model",
        id);
  }
  for (const std::string& name : wanted) {
    if (!listing.contains(name)) {
      fail("{} has no {}; choose a release of the model that has one", id, name);
    }
  }
}

fs::path download_revision(Repository& repository, const Revision& revision, ModelFiles files,
                           const HubSettings& settings, const DownloadProgress& progress) {
  const std::vector<std::string> wanted = choose(files, revision.files);
  require_listed(repository.id(), wanted, revision.files);

  const std::vector<Cache> begun = Cache::find(settings.cache, repository.id());
  const Cache cache = begun.empty() ? Cache(settings.cache, repository.id()) : begun.front();
  cache.prepare(revision);
  Downloader downloader(repository, cache, settings, progress);
  downloader.fetch(revision.commit, wanted);
  if (wanted.back() == kIndex) {
    const FileNames names = read_shard_names(cache.snapshot(revision.commit) / kIndex);
    const std::vector<std::string> shards(names.begin(), names.end());
    require_listed(repository.id(), shards, revision.files);
    downloader.fetch(revision.commit, shards);
  }
  // Last, so that an older snapshot stays in use until this one can replace it.
  cache.set_main_commit(revision.commit);
  return cache.snapshot(revision.commit);
}

fs::path find_snapshot(const std::string& id, ModelFiles files, const HubSettings& settings,
                       const DownloadProgress& progress) {
  if (settings.cache.empty()) fail("there is no home folder to keep {} in; set HF_HOME", id);
  const Cached cached = look_in(Cache::find(settings.cache, id), files);
  if (cached.snapshot && (cached.surely_whole || settings.offline)) return *cached.snapshot;
  if (settings.offline) {
    fail("{} is not {} the cache at {}{}; unset HF_HUB_OFFLINE to download it", id,
         cached.missing.empty() ? "in" : "wholly in", settings.cache.string(),
         cached.missing.empty() ? "" : fmt::format(" ({} is missing)", cached.missing));
  }

  Repository repository(id, settings);
  Revision revision;
  if (cached.snapshot) {
    try {
      revision = repository.main_revision();
    } catch (const Error&) {
      return *cached.snapshot;
    }
  } else {
    retry(settings, [&] { revision = repository.main_revision(); });
  }
  return download_revision(repository, revision, files, settings, progress);
}

}  // namespace
}  // namespace hub

std::filesystem::path find_model(const std::string& name, ModelFiles files,
                                 const HubSettings& settings, const DownloadProgress& progress) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(name, error);
  if (std::filesystem::is_directory(status)) return name;

  const std::size_t colon = name.find(':');
  if (hub::lower_case(name).ends_with(".gguf") ||
      (colon != std::string::npos && hub::is_model_id(name.substr(0, colon)))) {
    fail(
        "{:?} names a GGUF model, which is not supported yet; give a folder or a hub id with "
        "safetensors weights",
        name);
  }
  if (std::filesystem::exists(status)) {
    fail("{:?} is a file; give the folder that holds it, with config.json and the tokenizer", name);
  }
  if (!hub::is_model_id(name)) {
    fail("cannot open the folder {:?}: {}; give a model's folder, or a hub id such as owner/name",
         name, error.message());
  }
  return hub::find_snapshot(name, files, settings, progress);
}

}  // namespace pd

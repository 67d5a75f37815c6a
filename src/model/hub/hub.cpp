#include "model/hub/hub.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/error.h"
#include "model/hub/cache.h"
#include "model/hub/download.h"
#include "model/hub/gguf_names.h"
#include "model/hub/local.h"
#include "model/hub/names.h"
#include "model/hub/repository.h"

namespace pd {
namespace hub {
namespace {

namespace fs = std::filesystem;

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
        "{} has no model.safetensors or index of shards, and .bin and ONNX files are not "
        "supported; choose a safetensors or GGUF release of the model",
        id);
  }
  for (const std::string& name : wanted) {
    if (!listing.contains(name)) {
      fail("{} has no {}; choose a release of the model that has one", id, name);
    }
  }
}

Cache prepare_cache(const Repository& repository, const Revision& revision,
                    const HubSettings& settings) {
  const std::vector<Cache> begun = Cache::find(settings.cache, repository.id());
  Cache cache = begun.empty() ? Cache(settings.cache, repository.id()) : begun.front();
  cache.prepare(revision);
  return cache;
}

fs::path download_revision(Repository& repository, const Revision& revision, ModelFiles files,
                           const HubSettings& settings, const DownloadProgress& progress) {
  const std::vector<std::string> wanted = choose(files, revision.files);
  const auto is_listed = [&](const std::string& name) { return revision.files.contains(name); };
  if (const std::vector<GgufModel> models = gguf_models(revision.files);
      !models.empty() && !std::ranges::all_of(wanted, is_listed)) {
    fail("{0} holds GGUF files; choose one as {0}:TAG, where TAG is one of {1}", repository.id(),
         list_tags(models, models));
  }
  require_listed(repository.id(), wanted, revision.files);

  const Cache cache = prepare_cache(repository, revision, settings);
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

// The tokenizer is all in the first part.
std::vector<std::string> choose_parts(const GgufModel& model, ModelFiles files) {
  return files == ModelFiles::kTokenizer ? std::vector{model.files[0]} : model.files;
}

std::optional<fs::path> cached_gguf(const Cache& cache, std::string_view tag, ModelFiles files) {
  const std::optional<std::string> commit = cache.main_commit();
  if (!commit) return std::nullopt;
  const std::vector<GgufModel> matches =
      match_tag(gguf_models(cache.listing(*commit).value_or(cache.held(*commit))), tag);
  if (matches.size() != 1 || first_missing(cache, *commit, choose_parts(matches[0], files))) {
    return std::nullopt;
  }
  return cache.snapshot(*commit) / matches[0].files[0];
}

GgufModel listed_gguf(const std::string& id, std::string_view tag, const FileNames& listing) {
  const std::vector<GgufModel> models = gguf_models(listing);
  if (models.empty()) {
    fail("{} has no GGUF files; leave out \":{}\", or name a GGUF release of the model", id, tag);
  }
  const std::vector<GgufModel> matches = match_tag(models, tag);
  if (matches.size() == 1) return matches[0];
  fail("{} has {} for the tag {:?}; choose one of {}", id,
       matches.empty() ? "no GGUF file" : "several GGUF files", tag,
       list_tags(matches.empty() ? models : matches, models));
}

fs::path find_gguf(const std::string& id, std::string_view tag, ModelFiles files,
                   const HubSettings& settings, const DownloadProgress& progress) {
  for (const Cache& cache : Cache::find(settings.cache, id)) {
    if (std::optional<fs::path> file = cached_gguf(cache, tag, files)) return *file;
  }
  if (settings.offline) {
    fail("{}:{} is not in the cache at {}; unset HF_HUB_OFFLINE to download it", id, tag,
         settings.cache.string());
  }
  Repository repository(id, settings);
  Revision revision;
  retry(settings, [&] { revision = repository.main_revision(); });
  const GgufModel model = listed_gguf(repository.id(), tag, revision.files);
  require_listed(repository.id(), model.files, revision.files);

  const Cache cache = prepare_cache(repository, revision, settings);
  Downloader(repository, cache, settings, progress)
      .fetch(revision.commit, choose_parts(model, files));
  cache.set_main_commit(revision.commit);
  return cache.snapshot(revision.commit) / model.files[0];
}

}  // namespace
}  // namespace hub

std::filesystem::path find_model(const std::string& name, ModelFiles files,
                                 const HubSettings& settings, const DownloadProgress& progress) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(name, error);
  if (std::filesystem::is_directory(status)) {
    hub::refuse_gguf_folder(name, files);
    return name;
  }
  if (std::filesystem::exists(status)) {
    hub::require_gguf(name);
    return name;
  }

  const std::string id = name.substr(0, name.find(':'));
  const bool names_file = lower_case(id).ends_with(".gguf") && id == name;
  if (names_file || !hub::is_model_id(id)) {
    fail(
        "cannot open the {} {:?}: {}; give a model's folder, a GGUF file, or a hub id such as "
        "owner/name",
        names_file ? "file" : "folder", name, error.message());
  }
  if (settings.cache.empty()) fail("there is no home folder to keep {} in; set HF_HOME", id);
  if (id == name) return hub::find_snapshot(id, files, settings, progress);
  const std::string tag = name.substr(id.size() + 1);
  if (tag.empty() || std::ranges::any_of(tag, [](unsigned char c) { return c < ' '; })) {
    fail("{:?} has no usable tag after its colon; write it as {}:Q4_K_M", name, id);
  }
  return hub::find_gguf(id, tag, files, settings, progress);
}

}  // namespace pd

#include "model/hub/hub.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/error.h"
#include "model/config.h"
#include "model/hub/cache.h"
#include "model/hub/download.h"
#include "model/hub/gguf_names.h"
#include "model/hub/local.h"
#include "model/hub/model_name.h"
#include "model/hub/names.h"
#include "model/hub/preflight.h"
#include "model/hub/repository.h"
#include "model/hub/retry.h"
#include "model/pooling_config.h"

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
  std::copy_if(listing.begin(), listing.end(), std::back_inserter(chosen), is_pooling_file);
  if (files == ModelFiles::kConfig) return chosen;
  add(listing.contains(kIndex) && !listing.contains(kWeights) ? kIndex : kWeights, true);
  return chosen;
}

// A wanted file that the snapshot lacks or has only part of, if there is one.
std::optional<std::string> first_missing(const Cache& cache, const std::string& commit,
                                         const std::vector<std::string>& wanted) {
  for (const std::string& name : wanted) {
    if (!cache.has_whole(commit, name)) return name;
  }
  if (wanted.back() != kIndex) return std::nullopt;
  for (const std::string& shard : read_shard_names(cache.snapshot(commit) / kIndex)) {
    if (!cache.has_whole(commit, shard)) return shard;
  }
  return std::nullopt;
}

// find_model's arguments.
struct Search {
  const std::string& id;
  ModelFiles files;
  const HubSettings& settings;
  const DownloadProgress& progress;
  const TextCheck& check_text;
};

// What the cache can offer without the network.
struct Cached {
  std::optional<fs::path> path;
  // If not, the hub is asked first, and `path` serves only without it. It may be from a commit that
  // is no longer main's. Or a Python tool noted no list of files, and a snapshot that has all the
  // required ones may still lack, say, a chat template.
  bool sure = false;
  std::string fault;  // of an incomplete snapshot, such as "config.json is missing"

  void note_fault(const Cache& cache, const std::string& commit, const std::string& name) {
    if (fault.empty()) fault = name + (cache.has(commit, name) ? " is truncated" : " is missing");
  }
};

Cached cached_snapshot(const Search& search) {
  Cached best;
  for (const Cache& cache : Cache::find(search.settings.cache, search.id)) {
    for (const std::string& commit : cache.commits()) {
      const std::optional<FileNames> listing = cache.listing(commit);
      FileNames presumed = {"tokenizer_config.json"};
      if (cache.has(commit, kIndex) && !cache.has(commit, kWeights)) presumed.insert(kIndex);
      const std::vector<std::string> wanted = choose(search.files, listing.value_or(presumed));
      if (const std::optional<std::string> missing = first_missing(cache, commit, wanted)) {
        best.note_fault(cache, commit, *missing);
      } else if (listing && commit == cache.main_commit()) {
        return {.path = cache.snapshot(commit), .sure = true};
      } else if (!best.path) {
        best.path = cache.snapshot(commit);
      }
    }
  }
  return best;
}

// The cached model if that will do, or else what `download` makes of the hub's main revision.
fs::path find_or_download(const Search& search, const std::string& name, const Cached& cached,
                          const std::function<fs::path(Repository&, const Revision&)>& download) {
  const HubSettings& settings = search.settings;
  if (cached.path && (cached.sure || settings.offline)) return *cached.path;
  if (settings.offline) {
    fail("{} is not {} the cache at {}{}; unset HF_HUB_OFFLINE to download it", name,
         cached.fault.empty() ? "in" : "wholly in", settings.cache.string(),
         cached.fault.empty() ? "" : fmt::format(" ({})", cached.fault));
  }
  Repository repository(search.id, settings);
  Revision revision;
  if (cached.path) {
    try {
      revision = repository.main_revision();
    } catch (const Error&) {
      return *cached.path;
    }
  } else {
    retry(settings, [&] { revision = repository.main_revision(); });
  }
  return download(repository, revision);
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

// Fetches the weights of a snapshot that has all else, unless we could not run them.
void download_weights(const Search& search, Repository& repository, const Revision& revision,
                      const Cache& cache, bool sharded) {
  const fs::path snapshot = cache.snapshot(revision.commit);
  const FileNames names = sharded ? read_shard_names(snapshot / kIndex) : FileNames{kWeights};
  const std::vector<std::string> weights(names.begin(), names.end());
  require_listed(repository.id(), weights, revision.files);
  if (!first_missing(cache, revision.commit, weights)) return;

  const Config config = read_config(snapshot);
  if (search.check_text.folder) search.check_text.folder(snapshot);
  Downloader downloader(repository, cache, search.settings, search.progress);
  const std::vector<RemoteFile> files = downloader.describe(revision.commit, weights);
  downloader.check_space(files);
  preflight_safetensors(repository, files, config, search.settings);
  downloader.fetch(files);
}

fs::path download_snapshot(const Search& search, Repository& repository, const Revision& revision) {
  std::vector<std::string> wanted = choose(search.files, revision.files);
  const auto is_listed = [&](const std::string& name) { return revision.files.contains(name); };
  if (const std::vector<GgufModel> models = gguf_models(revision.files);
      !models.empty() && !std::ranges::all_of(wanted, is_listed)) {
    fail("{0} holds GGUF files; choose one as {0}:TAG, where TAG is one of {1}", repository.id(),
         list_tags(models, models));
  }
  require_listed(repository.id(), wanted, revision.files);

  const Cache cache = prepare_cache(repository, revision, search.settings);
  std::erase(wanted, kWeights);
  Downloader(repository, cache, search.settings, search.progress).fetch(revision.commit, wanted);
  if (search.files == ModelFiles::kAll) {
    download_weights(search, repository, revision, cache, wanted.back() == kIndex);
  }
  // Last, so that an older snapshot stays in use until this one can replace it.
  cache.set_main_commit(revision.commit);
  return cache.snapshot(revision.commit);
}

fs::path find_snapshot(const Search& search) {
  return find_or_download(search, search.id, cached_snapshot(search),
                          std::bind_front(download_snapshot, search));
}

// The tokenizer is all in the first part.
std::vector<std::string> choose_parts(const GgufModel& model, ModelFiles files) {
  return files == ModelFiles::kTokenizer ? std::vector{model.files[0]} : model.files;
}

// Fetching one tag moves main on, which leaves other tags behind in earlier snapshots.
Cached cached_gguf(const Search& search, std::string_view tag) {
  Cached best;
  for (const Cache& cache : Cache::find(search.settings.cache, search.id)) {
    for (const std::string& commit : cache.commits()) {
      const FileNames held = cache.held(commit);
      bool sure = commit == cache.main_commit();
      // The second is for the parts of a model that the hub also has whole.
      for (const FileNames& names : {cache.listing(commit).value_or(held), held}) {
        const std::vector<GgufModel> matches = match_tag(gguf_models(names), tag);
        if (matches.size() != 1) break;
        const auto missing = first_missing(cache, commit, choose_parts(matches[0], search.files));
        const fs::path path = cache.snapshot(commit) / matches[0].files[0];
        if (!missing && sure) return {.path = path, .sure = true};
        if (!missing && !best.path) best.path = path;
        if (missing && held.contains(*missing)) best.note_fault(cache, commit, *missing);
        sure = false;
      }
    }
  }
  return best;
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

fs::path download_gguf(const Search& search, std::string_view tag, Repository& repository,
                       const Revision& revision) {
  const GgufModel model = listed_gguf(repository.id(), tag, revision.files);
  require_listed(repository.id(), model.files, revision.files);

  const Cache cache = prepare_cache(repository, revision, search.settings);
  const std::vector<std::string> wanted = choose_parts(model, search.files);
  if (first_missing(cache, revision.commit, wanted)) {
    Downloader downloader(repository, cache, search.settings, search.progress);
    const std::vector<RemoteFile> parts = downloader.describe(revision.commit, wanted);
    preflight_gguf(repository, parts, search.files, search.check_text, search.settings);
    downloader.fetch(parts);
  }
  cache.set_main_commit(revision.commit);
  return cache.snapshot(revision.commit) / model.files[0];
}

fs::path find_gguf(const Search& search, std::string_view tag) {
  return find_or_download(search, fmt::format("{}:{}", search.id, tag), cached_gguf(search, tag),
                          std::bind_front(download_gguf, search, tag));
}

}  // namespace
}  // namespace hub

std::filesystem::path find_model(const std::string& name, ModelFiles files,
                                 const HubSettings& settings, const DownloadProgress& progress,
                                 const TextCheck& check_text) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(name, error);
  if (std::filesystem::is_directory(status)) {
    const std::filesystem::path folder = std::filesystem::canonical(name, error);
    if (const std::optional<std::string> id = hub::Cache::id_of(folder);
        id && std::filesystem::exists(folder / "snapshots", error)) {
      return find_hub_model(*id, files, {.cache = folder.parent_path(), .offline = true}, {});
    }
    hub::refuse_gguf_folder(name, files);
    return name;
  }
  if (std::filesystem::exists(status)) {
    hub::require_gguf(name);
    return name;
  }

  const std::string full = full_model_name(name, settings);
  const std::string id = full.substr(0, full.find(':'));
  const bool names_file = lower_case(id).ends_with(".gguf") && id == name;
  if (names_file || !hub::is_model_id(id)) {
    fail(
        "cannot open the {} {:?}: {}; give a model's folder, a GGUF file, or a hub id such as "
        "owner/name",
        names_file ? "file" : "folder", name, error.message());
  }
  return find_hub_model(full, files, settings, progress, check_text);
}

std::filesystem::path find_hub_model(const std::string& name, ModelFiles files,
                                     const HubSettings& settings, const DownloadProgress& progress,
                                     const TextCheck& check_text) {
  const std::string id = name.substr(0, name.find(':'));
  if (settings.cache.empty()) fail("there is no home folder to keep {} in; set HF_HOME", id);
  const hub::Search search = {id, files, settings, progress, check_text};
  if (id == name) return hub::find_snapshot(search);
  const std::string tag = name.substr(id.size() + 1);
  if (tag.empty() || std::ranges::any_of(tag, [](unsigned char c) { return c < ' '; })) {
    fail("{:?} has no usable tag after its colon; write it as {}:Q4_K_M", name, id);
  }
  return hub::find_gguf(search, tag);
}

}  // namespace pd

#include "model/hub/stored.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "model/hub/cache.h"
#include "model/hub/download.h"
#include "model/hub/gguf_names.h"

namespace pd {
namespace hub {
namespace {

namespace fs = std::filesystem;

bool is_real_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored));
}

// Links count as files, and lead nowhere: what lies behind one may be another model's, or the
// user's.
std::vector<fs::path> files_below(const fs::path& folder) {
  if (!is_real_folder(folder)) return {};
  std::vector<fs::path> files;
  for (const fs::path& entry : entries_of(folder)) {
    std::ranges::copy(is_real_folder(entry) ? files_below(entry) : std::vector{entry},
                      std::back_inserter(files));
  }
  return files;
}

std::uint64_t bytes_at(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  return error ? 0 : size;
}

// From each GGUF file's name to its model's tag, which chooses it in any of the snapshots.
std::map<std::string, std::string> tags_in(const Cache& cache) {
  FileNames known;
  std::vector<GgufModel> held;
  for (const fs::path& snapshot : entries_of(cache.folder() / "snapshots")) {
    FileNames names = cache.held(snapshot.filename());
    std::ranges::copy(gguf_models(names), std::back_inserter(held));
    known.merge(names);
    known.merge(cache.listing(snapshot.filename()).value_or(FileNames()));
  }
  const std::vector<GgufModel> all = gguf_models(known);
  std::map<std::string, std::string> tags;
  for (const GgufModel& model : held) {
    const std::string tag = shortest_tag(model, all);
    for (const std::string& file : model.files) tags[file] = ":" + tag;
  }
  return tags;
}

std::vector<StoredModel> models_in(const fs::path& root, const std::string& id) {
  const Cache cache(root, id);
  std::map<std::string, std::string> tags = tags_in(cache);
  std::map<std::string, StoredModel> models;        // by tag
  std::map<fs::path, std::set<std::string>> users;  // of each blob
  for (const fs::path& blob : files_below(cache.folder() / "blobs")) users[blob];

  const fs::path snapshots = cache.folder() / "snapshots";
  for (const fs::path& file : files_below(snapshots)) {
    const fs::path snapshot = snapshots / *file.lexically_relative(snapshots).begin();
    const std::string& tag = tags[file.lexically_relative(snapshot)];
    StoredModel& model = models[tag];
    model.files.push_back(file);
    std::error_code is_no_link;
    const fs::path target = file.parent_path() / fs::read_symlink(file, is_no_link);
    if (is_no_link) {
      model.bytes += bytes_at(file);
    } else if (const auto blob = users.find(target.lexically_normal()); blob != users.end()) {
      blob->second.insert(tag);
    }
  }
  for (auto& [blob, using_it] : users) {
    if (using_it.empty()) using_it.insert("");  // such as a download that was cut short
    for (const std::string& tag : using_it) models[tag].bytes += bytes_at(blob);
    if (using_it.size() == 1) models[*using_it.begin()].blobs.push_back(blob);
  }

  std::vector<StoredModel> found;
  for (auto& [tag, model] : models) {
    model.name = id + tag;
    model.repository = cache.folder();
    found.push_back(std::move(model));
  }
  return found;
}

void remove_path(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) fail("cannot delete {}: {}", path.string(), error.message());
}

}  // namespace
}  // namespace hub

bool StoredModel::was_at(const std::filesystem::path& place) const {
  const bool is_gguf = name.find(':') != std::string::npos;
  return std::ranges::any_of(files, [&](const std::filesystem::path& file) {
    return (is_gguf ? file : file.parent_path()) == place;
  });
}

std::vector<StoredModel> stored_models(const HubSettings& settings) {
  if (settings.cache.empty()) return {};
  HubSettings offline = settings;
  offline.offline = true;
  offline.cache = std::filesystem::absolute(settings.cache).lexically_normal();
  std::vector<StoredModel> all;
  for (const std::filesystem::path& folder : entries_of(offline.cache)) {
    const std::optional<std::string> id = hub::Cache::id_of(folder);
    if (!id) continue;
    for (StoredModel& model : hub::models_in(offline.cache, *id)) {
      try {
        model.path = find_hub_model(model.name, ModelFiles::kAll, offline, {});
      } catch (const Error&) {
        model.path.clear();
      }
      all.push_back(std::move(model));
    }
  }
  std::ranges::sort(all, {}, &StoredModel::name);
  return all;
}

void remove_stored(const StoredModel& model, const HubSettings& settings) {
  std::vector<std::unique_ptr<hub::OpenFile>> locks;
  for (const auto& lock : entries_of(settings.cache / ".locks" / model.repository.filename())) {
    if (!locks.emplace_back(hub::try_lock(lock)))
      fail("a download beside {} is under way; let it end, or stop it", model.name);
  }
  // Links first, so that a stop midway leaves blobs that the next listing shows.
  for (const auto& file : model.files) hub::remove_path(file);
  for (const auto& blob : model.blobs) hub::remove_path(blob);

  const auto is_bookkeeping = [&](const std::filesystem::path& file) {
    const std::string top = *file.lexically_relative(model.repository).begin();
    return top == "refs" || top == "trees" || top == "pd-engine" || top == ".no_exist";
  };
  if (hub::is_real_folder(model.repository) &&
      std::ranges::all_of(hub::files_below(model.repository), is_bookkeeping)) {
    hub::remove_path(model.repository);
  }
}

}  // namespace pd

#include "model/hub/cache.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "model/hub/names.h"
#include "model/hub/truncation.h"

namespace pd::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "models--";

void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail_writing(path, error);
}

void write_note(const fs::path& path, std::string_view text) {
  make_folder(path.parent_path());
  try {
    write_file(path, text);
  } catch (const Error& error) {
    fail("{}; free some space, or set HF_HUB_CACHE to a folder you can write to", error.what());
  }
}

// The keys of the object under "files".
std::optional<FileNames> read_listing(const fs::path& path) {
  try {
    const Json listing = read_json_object(path);
    const auto files = listing.find("files");
    if (files == listing.end() || !files->is_object()) return std::nullopt;
    FileNames names;
    for (const auto& file : files->items()) names.insert(file.key());
    return names;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

Cache::Cache(fs::path root, const std::string& id)
    : root_(std::move(root)),
      name_(std::string(kPrefix) + std::string(id).replace(id.find('/'), 1, "--")) {}

std::vector<Cache> Cache::find(const fs::path& root, const std::string& id) {
  const Cache exact(root, id);
  std::vector<Cache> found;
  for (const fs::path& entry : entries_of(root)) {
    Cache other = exact;
    other.name_ = entry.filename();
    if (lower_case(other.name_) != lower_case(exact.name_)) continue;
    found.insert(other.name_ == exact.name_ ? found.begin() : found.end(), other);
  }
  return found;
}

std::optional<std::string> Cache::id_of(const fs::path& folder) {
  std::string id = folder.filename();
  const std::size_t split = id.find("--", kPrefix.size());
  if (!id.starts_with(kPrefix) || split == std::string::npos) return std::nullopt;
  id.replace(split, 2, "/").erase(0, kPrefix.size());
  return is_model_id(id) ? std::optional(id) : std::nullopt;
}

fs::path Cache::snapshot(const std::string& commit) const {
  return folder() / "snapshots" / commit;
}

fs::path Cache::blob(const RemoteFile& file) const { return folder() / "blobs" / file.etag; }

fs::path Cache::partial_blob(const RemoteFile& file) const { return blob(file) += ".incomplete"; }

fs::path Cache::lock(const RemoteFile& file) const {
  return root_ / ".locks" / name_ / (file.etag + ".lock");
}

// Not in trees/: the Python tools expect each file's digest there, which we do not ask for.
fs::path Cache::own_listing(const std::string& commit) const {
  return folder() / "pd-engine" / (commit + ".json");
}

bool Cache::has(const std::string& commit, const std::string& name) const {
  std::error_code ignored;
  return fs::is_regular_file(snapshot(commit) / name, ignored);
}

bool Cache::has_whole(const std::string& commit, const std::string& name) const {
  return has(commit, name) && !looks_truncated(snapshot(commit) / name);
}

std::optional<std::string> Cache::main_commit() const {
  std::string commit;
  std::ifstream(folder() / "refs" / "main") >> commit;
  if (!is_sha1(commit)) return std::nullopt;
  return commit;
}

std::vector<std::string> Cache::commits() const {
  std::set<std::string> named;
  std::error_code error;
  for (fs::recursive_directory_iterator ref(folder() / "refs", error), end; !error && ref != end;
       ref.increment(error)) {
    if (std::string commit; std::ifstream(ref->path()) >> commit) named.insert(commit);
  }
  std::vector<std::pair<fs::file_time_type, std::string>> dated;
  for (fs::directory_iterator entry(folder() / "snapshots", error), end; !error && entry != end;
       entry.increment(error)) {
    std::string commit = entry->path().filename();
    std::error_code ignored;
    if (is_sha1(commit) && !named.contains(commit)) {
      dated.emplace_back(entry->last_write_time(ignored), std::move(commit));
    }
  }
  std::ranges::sort(dated, std::greater());
  std::vector<std::string> commits;
  if (std::optional<std::string> main = main_commit()) commits.push_back(std::move(*main));
  for (auto& [time, commit] : dated) commits.push_back(std::move(commit));
  return commits;
}

FileNames Cache::held(const std::string& commit) const {
  const fs::path top = snapshot(commit);
  FileNames names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(top, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().lexically_relative(top);
    if (has(commit, name)) names.insert(name);
  }
  return names;
}

std::optional<FileNames> Cache::listing(const std::string& commit) const {
  if (auto names = read_listing(own_listing(commit))) return names;
  return read_listing(folder() / "trees" / (commit + ".json"));
}

void Cache::prepare(const Revision& revision) const {
  make_folder(folder() / "blobs");
  make_folder(root_ / ".locks" / name_);
  make_folder(snapshot(revision.commit));
  Json files = Json::object();
  for (const std::string& name : revision.files) files[name] = Json::object();
  write_note(own_listing(revision.commit), Json{{"files", files}}.dump());
}

void Cache::link(const RemoteFile& file) const {
  const fs::path path = snapshot(file.commit) / file.name;
  make_folder(path.parent_path());
  std::error_code error;
  check_nothing_lost(path, blob(file));
  fs::remove(path, error);  // a link whose blob was deleted, or a truncated copy
  fs::create_symlink(blob(file).lexically_relative(path.parent_path()), path, error);
  // On a file system without links, the snapshot holds the files themselves.
  if (error) fs::rename(blob(file), path, error);
  if (error) fail_writing(path, error);
}

void Cache::set_main_commit(const std::string& commit) const {
  if (main_commit() != commit) write_note(folder() / "refs" / "main", commit);
}

FileNames read_shard_names(const fs::path& index) {
  const Json content = read_json_object(index);
  const auto map = content.find("weight_map");
  if (map == content.end() || !map->is_object() || map->empty()) {
    fail("{} names no shards; choose another copy of the model", index.string());
  }
  FileNames shards;
  for (const Json& shard : *map) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (!is_plain_name(name) || !name.ends_with(".safetensors")) {
      fail(
          "{} names a shard that is not a safetensors file beside it; choose another copy of the "
          "model",
          index.string());
    }
    shards.insert(name);
  }
  return shards;
}

void fail_writing(const fs::path& path, std::error_code cause) {
  const bool full = cause.value() == ENOSPC || cause.value() == EDQUOT;
  fail("cannot write {}: {}; {}", path.string(), cause.message(),
       full ? "free some space and run again to resume, or set HF_HUB_CACHE to a larger disk"
            : "set HF_HUB_CACHE to a folder you can write to");
}

}  // namespace pd::hub

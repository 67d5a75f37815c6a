#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "model/hub/repository.h"

namespace pd::hub {

// One model's part of the Hugging Face cache; docs/downloads.md shows the layout.
// Commits, etags and file names must have been checked (see names.h) before they come here.
class Cache {
 public:
  Cache(std::filesystem::path root, const std::string& id);

  // The parts that exist for `id`, however it was capitalised. Its own spelling comes first.
  static std::vector<Cache> find(const std::filesystem::path& root, const std::string& id);

  // The model whose part a folder is, by its name.
  static std::optional<std::string> id_of(const std::filesystem::path& folder);

  std::filesystem::path folder() const { return root_ / name_; }
  std::filesystem::path snapshot(const std::string& commit) const;
  std::filesystem::path blob(const RemoteFile& file) const;
  std::filesystem::path partial_blob(const RemoteFile& file) const;
  std::filesystem::path lock(const RemoteFile& file) const;

  // Reading treats whatever is damaged as absent.
  bool has(const std::string& commit, const std::string& name) const;
  bool has_whole(const std::string& commit, const std::string& name) const;  // and not truncated
  std::optional<std::string> main_commit() const;
  // The commits of all snapshots but those of other branches and tags: main's, then the newest.
  std::vector<std::string> commits() const;
  FileNames held(const std::string& commit) const;  // the files in its snapshot
  // Every file that the commit has on the hub, if we or the Python tools have noted them.
  std::optional<FileNames> listing(const std::string& commit) const;

  // Makes the folders and notes the revision's files. Call it before writing anything else.
  void prepare(const Revision& revision) const;
  // Puts the file's blob into its snapshot. The caller holds the file's lock.
  void link(const RemoteFile& file) const;
  void set_main_commit(const std::string& commit) const;

 private:
  std::filesystem::path own_listing(const std::string& commit) const;

  std::filesystem::path root_;
  std::string name_;
};

// The shards that a model.safetensors.index.json names. Throws Error unless all are plain names.
FileNames read_shard_names(const std::filesystem::path& index);

// Throws the Error for a failure to write `path` in the cache.
[[noreturn]] void fail_writing(const std::filesystem::path& path, std::error_code cause);

}  // namespace pd::hub

#pragma once

#include <string>
#include <vector>

#include "model/hub/cache.h"
#include "model/hub/hub.h"
#include "model/hub/partial_file.h"
#include "model/hub/repository.h"

namespace pd::hub {

// Null if another holds the lock. It is flock(2), as in the Python tools, so it ends when the
// file is closed or its holder dies.
std::unique_ptr<OpenFile> try_lock(const std::filesystem::path& path);

// Brings files from a repository into its cache, trying again after transient failures.
// All four arguments must outlive it.
class Downloader {
 public:
  Downloader(Repository& repository, const Cache& cache, const HubSettings& settings,
             const DownloadProgress& progress);

  // Fetches those of `names` that the snapshot lacks, having checked that they all fit on the
  // disk. A file appears in the snapshot only when it is whole and verified. Throws Error.
  void fetch(const std::string& commit, const std::vector<std::string>& names);

  // The same in steps, for a caller that looks at the files first.
  std::vector<RemoteFile> describe(const std::string& commit,
                                   const std::vector<std::string>& names);
  void check_space(const std::vector<RemoteFile>& files) const;
  void fetch(const std::vector<RemoteFile>& files);

 private:
  void install(const RemoteFile& file);
  void download(const RemoteFile& file);
  void report_unfinished(const RemoteFile& file, std::uint64_t done) const;

  Repository& repository_;
  const Cache& cache_;
  const HubSettings& settings_;
  const DownloadProgress& progress_;
};

}  // namespace pd::hub

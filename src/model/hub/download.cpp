#include "model/hub/download.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <optional>
#include <thread>

#include "base/system.h"
#include "model/hub/partial_file.h"
#include "model/hub/retry.h"
#include "model/hub/truncation.h"

namespace pd::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kLockPoll{100};

std::optional<std::uint64_t> size_on_disk(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error) return std::nullopt;
  return size;
}

}  // namespace

std::unique_ptr<OpenFile> try_lock(const fs::path& path) {
  auto file = std::make_unique<OpenFile>(path);
  if (::flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK || errno == EINTR) return nullptr;
    fail("cannot lock {}: {}; set HF_HUB_CACHE to a folder on a local disk", path.string(),
         std::strerror(errno));
  }
  // The last holder may have deleted the file, and a lock on a deleted file excludes no one.
  struct stat status{};
  if (::fstat(file->descriptor(), &status) == 0 && status.st_nlink == 0) return nullptr;
  return file;
}

Downloader::Downloader(Repository& repository, const Cache& cache, const HubSettings& settings,
                       const DownloadProgress& progress)
    : repository_(repository), cache_(cache), settings_(settings), progress_(progress) {}

void Downloader::fetch(const std::string& commit, const std::vector<std::string>& names) {
  std::vector<std::string> missing = names;
  std::erase_if(missing, [&](const std::string& name) { return cache_.has_whole(commit, name); });
  fetch(describe(commit, missing));
}

std::vector<RemoteFile> Downloader::describe(const std::string& commit,
                                             const std::vector<std::string>& names) {
  std::vector<RemoteFile> files;
  for (const std::string& name : names) {
    retry(settings_, [&] { files.push_back(repository_.describe(commit, name)); });
  }
  return files;
}

void Downloader::fetch(const std::vector<RemoteFile>& files) {
  check_space(files);
  for (const RemoteFile& file : files) {
    if (!cache_.has_whole(file.commit, file.name)) install(file);
  }
}

void Downloader::check_space(const std::vector<RemoteFile>& files) const {
  std::uint64_t needed = 0;
  for (const RemoteFile& file : files) {
    if (size_on_disk(cache_.blob(file)) == file.size || cache_.has_whole(file.commit, file.name)) {
      continue;
    }
    needed += file.size - std::min(file.size, size_on_disk(cache_.partial_blob(file)).value_or(0));
  }
  std::error_code error;
  const fs::space_info space = fs::space(cache_.folder(), error);
  // Some network file systems report no size at all.
  if (!error && space.capacity > 0 && needed > space.available) {
    fail(
        "{} needs {} more on disk, but {} has {} free; free some space, or set HF_HUB_CACHE to a "
        "larger disk",
        repository_.id(), format_bytes(needed), settings_.cache.string(),
        format_bytes(space.available));
  }
}

void Downloader::install(const RemoteFile& file) {
  std::unique_ptr<OpenFile> lock = try_lock(cache_.lock(file));
  const bool waited = !lock;
  for (; !lock; lock = try_lock(cache_.lock(file))) {
    // Show how far the other download has come.
    report_unfinished(file, size_on_disk(cache_.partial_blob(file)).value_or(0));
    std::this_thread::sleep_for(kLockPoll);
  }
  bool downloaded = false;
  if (!cache_.has_whole(file.commit, file.name)) {
    downloaded = size_on_disk(cache_.blob(file)) != file.size;
    if (downloaded && cache_.has(file.commit, file.name)) {
      settings_.warn(fmt::format("the cached {} of {} is truncated, and is being fetched again",
                                 file.name, repository_.id()));
    }
    if (downloaded) download(file);
    cache_.link(file);
  }
  if (progress_ && (downloaded || waited)) progress_(file.name, file.size, file.size);
}

void Downloader::download(const RemoteFile& file) {
  PartialFile partial(cache_.partial_blob(file), file);
  const auto take = [&](std::uint64_t position, std::string_view piece) {
    if (position != partial.size()) partial.clear();
    partial.append(piece);
    report_unfinished(file, partial.size());
  };
  // The second round is for a first that was spoilt, on the way or by what it resumed from.
  for (int round = 0; round < 2; ++round) {
    report_unfinished(file, partial.size());
    while (partial.size() < file.size) {
      // A try that gets further than any before it is no failure, so a poor line still finishes.
      const std::uint64_t furthest = partial.size();
      const auto read_on = [&] {
        try {
          repository_.read(file, partial.size(), take);
        } catch (const TransientError&) {
          if (partial.size() <= furthest) throw;
        }
      };
      retry(settings_, read_on, [&] { report_unfinished(file, partial.size()); });
    }
    if (!partial.verify()) continue;
    check_nothing_lost(cache_.blob(file), cache_.partial_blob(file));
    return partial.move_to(cache_.blob(file));
  }
  fail("{} of {} arrived twice with the wrong checksum; check HF_ENDPOINT and any proxy", file.name,
       repository_.id());
}

void Downloader::report_unfinished(const RemoteFile& file, std::uint64_t done) const {
  if (progress_ && done < file.size) progress_(file.name, done, file.size);
}

}  // namespace pd::hub

#include "scheduler/saved/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <random>
#include <thread>
#include <tuple>

#include "base/error.h"
#include "base/system.h"

namespace pd::saved {
namespace {

constexpr std::string_view kWhole = "kv";
constexpr std::string_view kUnfinished = "part";
constexpr int kToRead = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
constexpr std::size_t kMostAtOnce = 1 << 30;  // macOS refuses to read or write 2 GiB

std::string name_for(std::string_view stem, std::string_view ending) {
  return fmt::format("{}.{:016x}.{}", stem, XXH3_64bits(stem.data(), stem.size()), ending);
}

std::string stem_of(const std::string& name) { return name.substr(0, name.find('.')); }

bool is_named(const std::string& name, std::string_view ending) {
  return name == name_for(stem_of(name), ending);
}

bool is_our_file(const struct stat& status) {
  return S_ISREG(status.st_mode) && status.st_uid == ::geteuid();
}

std::pair<std::int64_t, std::int64_t> time_of(const struct stat& status) {
#ifdef __APPLE__
  return {status.st_mtimespec.tv_sec, status.st_mtimespec.tv_nsec};
#else
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
#endif
}

std::string last_error() { return std::generic_category().message(errno); }

// Where a file system has no locks, this always succeeds. The worst outcome is a lost file.
bool try_lock(const Descriptor& file) {
  return ::flock(file.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

// Leaves the cause in errno.
bool make_folders(const std::filesystem::path& path) {
  const auto make = [&] { return ::mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST; };
  return make() || (errno == ENOENT && path.has_parent_path() && path.has_relative_path() &&
                    make_folders(path.parent_path()) && make());
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

bool OpenFile::read(std::size_t offset, void* to, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count =
        ::pread(descriptor.get(), static_cast<char*>(to) + done,
                std::min(bytes - done, kMostAtOnce), static_cast<off_t>(offset + done));
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

// All later calls go through the descriptor that is checked here, so it does not matter who can
// write to `parent`.
Folder::Folder(const std::filesystem::path& parent, std::size_t limit)
    : path_(parent / kName), limit_(limit) {
  if (make_folders(path_)) folder_ = Descriptor(::open(path_.c_str(), kToRead | O_DIRECTORY));
  struct stat status = {};
  if (!folder_ || ::fstat(folder_.get(), &status) != 0 ||
      ::faccessat(folder_.get(), ".", W_OK | X_OK, AT_EACCESS) != 0) {
    fail("cannot keep prompts in {}: {}; give --cache-dir a folder that you can write to",
         path_.string(), last_error());
  }
  if (status.st_uid != ::geteuid()) {
    fail("cannot keep prompts in {}: it is another user's; give --cache-dir a folder of your own",
         path_.string());
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    fail("cannot keep prompts in {}: it is open to other users; delete it, or `chmod 700` it",
         path_.string());
  }
  ::clock_gettime(CLOCK_REALTIME, &now_);
}

void Folder::fail_to_write() const {
  fail("cannot save a prompt in {}: {}", path_.string(), last_error());
}

std::vector<std::string> Folder::names() const {
  std::vector<std::string> all;
  const int again = ::openat(folder_.get(), ".", kToRead | O_DIRECTORY);
  DIR* listing = again < 0 ? nullptr : ::fdopendir(again);
  if (!listing) {
    const Descriptor unused(again);
    fail("cannot list {}: {}", path_.string(), last_error());
  }
  while (const dirent* entry = ::readdir(listing)) all.emplace_back(entry->d_name);
  ::closedir(listing);
  return all;
}

std::vector<std::string> Folder::stems() const {
  std::vector<std::string> all;
  for (const std::string& name : names()) {
    if (is_named(name, kWhole)) all.push_back(stem_of(name));
  }
  return all;
}

std::optional<OpenFile> Folder::open(const std::string& stem) const {
  Descriptor file(::openat(folder_.get(), name_for(stem, kWhole).c_str(), kToRead));
  struct stat status = {};
  if (!file || ::fstat(file.get(), &status) != 0 || !is_our_file(status) ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return std::nullopt;
  }
  return OpenFile{std::move(file), static_cast<std::size_t>(status.st_size)};
}

bool Folder::remove(const std::string& stem) const {
  const std::string name = name_for(stem, kWhole);
  struct stat status = {};
  return ::fstatat(folder_.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 &&
         is_our_file(status) && ::unlinkat(folder_.get(), name.c_str(), 0) == 0;
}

void Folder::keep(const std::string& stem) {
  const std::array times = {now_, now_};
  if (const auto [name, is_new] = kept_.insert(name_for(stem, kWhole)); is_new) {
    ::utimensat(folder_.get(), name->c_str(), times.data(), AT_SYMLINK_NOFOLLOW);
  }
}

// Its holder only lists, deletes and sizes files. One that has been stopped must not stop us.
Descriptor Folder::lock() const {
  Descriptor held(::openat(folder_.get(), ".", kToRead | O_DIRECTORY));
  if (!held) fail_to_write();
  for (const auto deadline = Clock::now() + std::chrono::seconds(5); !try_lock(held);) {
    if (Clock::now() > deadline)
      fail("cannot save a prompt in {}: another process keeps it locked", path_.string());
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return held;
}

void Folder::trim() {
  const Descriptor held = lock();
  kept_.clear();
  make_room(0);
}

void Folder::make_room(std::size_t bytes) const {
  struct Old {
    std::pair<std::int64_t, std::int64_t> used;
    std::string name;
    std::size_t size;
  };
  std::vector<Old> old;
  std::size_t staying = bytes;
  for (std::string& name : names()) {
    const bool is_whole = is_named(name, kWhole);
    struct stat status = {};
    if ((!is_whole && !is_named(name, kUnfinished)) ||
        ::fstatat(folder_.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        !is_our_file(status)) {
      continue;
    }
    if (is_whole && !kept_.contains(name)) {
      old.push_back({time_of(status), std::move(name), static_cast<std::size_t>(status.st_size)});
      continue;
    }
    // A writer holds a lock on its file for as long as it lives.
    const Descriptor file(is_whole ? -1 : ::openat(folder_.get(), name.c_str(), kToRead));
    if (file && ::flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
      ::unlinkat(folder_.get(), name.c_str(), 0);
    } else {
      staying += status.st_size;
    }
  }
  if (bytes > 0 && staying > limit_) {
    fail("a prompt does not fit whole in the {} of --cache-dir-size; raise it to save more",
         format_bytes(limit_));
  }
  std::ranges::sort(old, [](const Old& a, const Old& b) {
    return std::tie(b.used, a.name) < std::tie(a.used, b.name);
  });
  for (const Old& file : old) {
    staying += file.size;
    if (staying > limit_) ::unlinkat(folder_.get(), file.name.c_str(), 0);
  }
}

Folder::Writer::~Writer() {
  if (file_) ::unlinkat(folder_.folder_.get(), name_.c_str(), 0);
}

// The file gets its size under the lock, so that other processes count it.
void Folder::Writer::grow(std::size_t bytes) {
  size_ += bytes;
  // Passing this limit would raise a signal that ends the process.
  if (rlimit most = {}; ::getrlimit(RLIMIT_FSIZE, &most) == 0 && size_ > most.rlim_cur) {
    errno = EFBIG;
    folder_.fail_to_write();
  }
  const Descriptor held = folder_.lock();
  folder_.make_room(bytes);
  if (!file_) {
    std::random_device random;
    name_ = name_for(fmt::format("{:08x}{:08x}", random(), random()), kUnfinished);
    file_ = Descriptor(::openat(folder_.folder_.get(), name_.c_str(),
                                O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  }
  if (!file_ || !try_lock(file_) || ::ftruncate(file_.get(), static_cast<off_t>(size_)) != 0) {
    folder_.fail_to_write();
  }
}

void Folder::Writer::append(std::span<const std::span<const std::byte>> parts) {
  std::size_t bytes = 0;
  for (const auto part : parts) bytes += part.size();
  grow(bytes);
  for (auto part : parts) {
    while (!part.empty()) {
      const ssize_t count = ::write(file_.get(), part.data(), std::min(part.size(), kMostAtOnce));
      if (count < 0 && errno != EINTR) folder_.fail_to_write();
      part = part.subspan(std::max<ssize_t>(count, 0));
    }
  }
}

// There is no fsync: what a power cut loses fails its checksum. The lock keeps the file from
// escaping a count between its two names.
void Folder::Writer::finish(const std::string& stem) {
  const int folder = folder_.folder_.get();
  const std::string name = name_for(stem, kWhole);
  const Descriptor held = folder_.lock();
  if (struct stat status = {};
      ::fstatat(folder, name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 && !is_our_file(status)) {
    errno = EEXIST;
    folder_.fail_to_write();
  }
  if (::renameat(folder, name_.c_str(), folder, name.c_str()) != 0) folder_.fail_to_write();
  file_ = Descriptor();
  folder_.keep(stem);
}

}  // namespace pd::saved

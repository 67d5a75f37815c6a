#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/fault_guard.h"
#include "base/types.h"

namespace pd {
namespace {

// What fstat tells of a file's content.
struct Stamp {
  std::size_t size = 0;
  std::uint64_t modified = 0;  // mtime, in nanoseconds
  std::uint64_t changed = 0;   // ctime
  std::uint64_t inode = 0;

  std::string text() const { return fmt::format("{} {} {} {}\n", inode, size, modified, changed); }
};

std::optional<Stamp> stamp_of(int descriptor) {
  struct stat status = {};
  if (::fstat(descriptor, &status) != 0) return std::nullopt;
  const auto count = [](const timespec& time) {
    return static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
  };
#ifdef __APPLE__
  return Stamp{static_cast<std::size_t>(status.st_size), count(status.st_mtimespec),
               count(status.st_ctimespec), status.st_ino};
#else
  return Stamp{static_cast<std::size_t>(status.st_size), count(status.st_mtim),
               count(status.st_ctim), status.st_ino};
#endif
}

// A hash of 256 blocks spread evenly over the file, which are all of it up to 1 MiB.
std::size_t sample_content(int descriptor, std::size_t size) {
  std::array<char, 4096> block{};
  const std::size_t stride = round_up(ceil_div<std::size_t>(size, 256), block.size());
  std::size_t hash = 0;
  for (std::size_t at = 0; at < size; at += stride) {
    const ssize_t got = ::pread(descriptor, block.data(), block.size(), static_cast<off_t>(at));
    const std::string_view read(block.data(), std::max<ssize_t>(got, 0));
    hash = hash * 31 + std::hash<std::string_view>()(read);
  }
  return hash;
}

[[noreturn]] void fail_to_map(const std::filesystem::path& path) {
  fail("cannot map {} into memory: {}; raise the memory limit or use a smaller model",
       path.string(), std::strerror(errno));
}

}  // namespace

// The open file, and what it was like when it was opened.
class MappedFile::Source {
 public:
  explicit Source(const std::filesystem::path& path)
      : name_(path.string()), descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor_ < 0) fail("cannot read {}: {}", name_, std::strerror(errno));
    opened_ = stamp_of(descriptor_).value_or(Stamp{});
    sampled_at_ = opened_.changed;
    sample_ = sample_content(descriptor_, opened_.size);
  }
  ~Source() { ::close(descriptor_); }
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

  int descriptor() const { return descriptor_; }
  std::size_t size() const { return opened_.size; }
  const Stamp& opened() const { return opened_; }
  void guard(std::span<std::byte> mapping) { guard_.emplace(mapping); }

  void check() {
    if (!spoilt_ && unchanged()) return;
    spoilt_ = true;
    fail(
        "{} was changed or became unreadable while in use; load the model again, and replace such "
        "a file with `mv` rather than writing over it",
        name_);
  }

 private:
  bool unchanged() {
    const std::optional<Stamp> now = stamp_of(descriptor_);
    if (!now || now->size != opened_.size || now->modified != opened_.modified) return false;
    if (guard_ && guard_->tripped()) return false;
    // `cp -p` can leave the size and mtime as they were. It cannot hide from ctime, but that also
    // moves with a rename, a link or chmod, so the content has to decide.
    if (now->changed == sampled_at_) return true;
    if (sample_content(descriptor_, now->size) != sample_) return false;
    sampled_at_ = now->changed;
    return true;
  }

  std::string name_;
  int descriptor_;
  Stamp opened_;
  std::size_t sample_ = 0;
  std::atomic<std::uint64_t> sampled_at_ = 0;  // the last ctime at which the sample still held
  std::atomic<bool> spoilt_ = false;
  std::optional<FaultGuard> guard_;
};

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code error;
  // This fails for a folder, and for a FIFO, which open would wait on.
  [[maybe_unused]] const auto size = std::filesystem::file_size(path, error);
  if (error) fail("cannot read {}: {}; get a fresh copy", path.string(), error.message());
  source_ = std::make_unique<Source>(path);
  if (source_->size() == 0) return;

  void* address =
      ::mmap(nullptr, source_->size(), PROT_READ, MAP_PRIVATE, source_->descriptor(), 0);
  if (address == MAP_FAILED) fail_to_map(path);
  bytes_ = {static_cast<std::byte*>(address), source_->size()};
  source_->guard(bytes_);
}

MappedFile::MappedFile(const std::filesystem::path& path, std::string_view head, std::size_t size) {
  if (size == 0) return;
  // Only what can be written to is charged against the system's memory.
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) fail_to_map(path);
  head = head.substr(0, size);
  if (!head.empty() && ::mprotect(address, head.size(), PROT_READ | PROT_WRITE) != 0) {
    ::munmap(address, size);
    fail_to_map(path);
  }
  std::ranges::copy(head, static_cast<char*>(address));
  bytes_ = {static_cast<std::byte*>(address), size};
}

MappedFile::~MappedFile() {
  source_.reset();  // first, since the addresses may at once be someone else's
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

void MappedFile::release(std::span<const std::byte> part) const {
  if (is_stand_in()) return;  // Its head could not be read again.
  const std::size_t offset = part.data() - bytes_.data();
  const std::size_t lead = offset % ::sysconf(_SC_PAGESIZE);
  ::madvise(bytes_.data() + offset - lead, part.size() + lead, MADV_DONTNEED);
}

void MappedFile::check() const {
  if (source_) source_->check();
}

std::string MappedFile::stamp() const { return source_ ? source_->opened().text() : ""; }

std::string file_stamp(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const Stamp stamp = stamp_of(descriptor).value_or(Stamp());
  if (descriptor >= 0) ::close(descriptor);
  return stamp.text();
}

std::unique_ptr<MappedFile> map_file(const std::filesystem::path& path) {
  return std::make_unique<MappedFile>(path);
}

}  // namespace pd

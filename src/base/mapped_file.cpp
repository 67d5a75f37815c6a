#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace pd {

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code error;
  const std::size_t size = std::filesystem::file_size(path, error);
  if (error) fail("cannot read {}: {}; get a fresh copy", path.string(), error.message());
  if (size == 0) return;

  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) fail("cannot read {}: {}", path.string(), std::strerror(errno));
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  const int cause = errno;
  ::close(file);
  if (address == MAP_FAILED) {
    fail("cannot map {} into memory: {}; raise the memory limit or use a smaller model",
         path.string(), std::strerror(cause));
  }
  bytes_ = {static_cast<std::byte*>(address), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

void MappedFile::release(std::span<const std::byte> part) const {
  const std::size_t offset = part.data() - bytes_.data();
  const std::size_t lead = offset % ::sysconf(_SC_PAGESIZE);
  ::madvise(bytes_.data() + offset - lead, part.size() + lead, MADV_DONTNEED);
}

}  // namespace pd

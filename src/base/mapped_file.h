#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

namespace pd {

// A whole file, mapped read-only. Pages are read from disk as they are touched.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);  // Throws Error naming the file.
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return bytes_; }

  // Gives back the memory behind `part` of bytes(). It stays readable.
  void release(std::span<const std::byte> part) const;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace pd

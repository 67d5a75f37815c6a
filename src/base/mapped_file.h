#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "pd/error.h"

namespace pd {

// A whole file, mapped read-only. Pages are read from disk as they are touched, so if someone
// overwrites the file, its bytes change, and if they truncate it, they become zeros. Whatever was
// read holds only once a later check() has passed.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);  // Throws Error naming the file.
  // Stands in for a file of `size` bytes of which only `head` is at hand. The rest is zeros, and
  // takes no memory.
  MappedFile(const std::filesystem::path& path, std::string_view head, std::size_t size);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
  }
  bool is_stand_in() const { return !source_; }

  // Gives back the memory behind `part` of bytes(). It stays readable.
  void release(std::span<const std::byte> part) const;

  // Throws Error, now and ever after, if the file has been written to since it was opened.
  // Renaming, replacing, linking or deleting it changes nothing. Costs one fstat; any thread may
  // call it.
  void check() const;
  std::string stamp() const;  // as file_stamp, when it was opened

 private:
  class Source;

  std::span<std::byte> bytes_;
  std::unique_ptr<Source> source_;
};

// A line that is another once the file has been written to or replaced. It reads none of the file.
std::string file_stamp(const std::filesystem::path& path);

// How a reader gets its files: map_file, or something that makes stand-ins.
using MapFile = std::function<std::unique_ptr<MappedFile>(const std::filesystem::path&)>;
std::unique_ptr<MappedFile> map_file(const std::filesystem::path& path);

// Thrown by a reader for a file that ends before its own header says it does.
class TruncatedError : public Error {
 public:
  using Error::Error;
};

// The result of `read`, once `files.check_files()` has passed. That is called even if `read` throws
// Error, since a file that changed meanwhile is the better explanation.
template <class Files, class Read>
auto read_checked(const Files& files, const Read& read) {
  try {
    auto result = read();
    files.check_files();
    return result;
  } catch (const Error&) {
    files.check_files();
    throw;
  }
}

}  // namespace pd

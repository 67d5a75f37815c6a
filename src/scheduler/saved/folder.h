#pragma once

#include <cstddef>
#include <ctime>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace pd::saved {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

// It stays readable if it is deleted or replaced.
struct OpenFile {
  Descriptor descriptor;
  std::size_t size = 0;

  // Returns false unless all of it could be read.
  bool read(std::size_t offset, void* to, std::size_t bytes) const;
};

// One use of a folder that only this user can enter, and that several processes may share. Files go
// by their stems. A file's name ends in a checksum of its stem, and any other file is left alone.
// Functions throw Error with a line for the user.
class Folder {
 public:
  static constexpr const char* kName = "pd-engine-prompts";

  // Opens kName in `parent`, and makes both if need be. Its files may take `limit` bytes.
  Folder(const std::filesystem::path& parent, std::size_t limit);

  std::vector<std::string> stems() const;
  // Nothing if the file is gone, or if another user could have written it.
  std::optional<OpenFile> open(const std::string& stem) const;
  bool remove(const std::string& stem) const;  // whether it was there

  // Marks a file as used now. This object will not delete it to make room.
  void keep(const std::string& stem);
  // Deletes what dead writers left, and then the least recently used until the rest fit. Of files
  // that were used together, the greatest stem goes first.
  void trim();

  // A file that gets its name once it is whole, and is deleted if it never is.
  class Writer {
   public:
    explicit Writer(Folder& folder) : folder_(folder) {}
    Writer(const Writer&) = delete;
    Writer& operator=(const Writer&) = delete;
    ~Writer();

    // Makes room first.
    void append(std::span<const std::span<const std::byte>> parts);
    void finish(const std::string& stem);  // and keeps it

   private:
    void grow(std::size_t bytes);

    Folder& folder_;
    std::string name_;
    Descriptor file_;
    std::size_t size_ = 0;
  };

 private:
  std::vector<std::string> names() const;
  Descriptor lock() const;
  void make_room(std::size_t bytes) const;
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::size_t limit_;
  Descriptor folder_;
  timespec now_ = {};
  std::set<std::string> kept_;  // names
};

}  // namespace pd::saved

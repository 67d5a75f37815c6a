#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "model/hub/repository.h"

struct evp_md_ctx_st;

namespace pd::hub {

// A file opened for reading and appending, and created if need be.
class OpenFile {
 public:
  explicit OpenFile(const std::filesystem::path& path);  // Throws Error.
  ~OpenFile();
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

// The first bytes of a download, on disk, with their running digest. The caller holds the file's
// lock. Failures to write throw Error.
class PartialFile {
 public:
  // Takes up whatever an earlier download left at `path`. `file` must outlive this.
  PartialFile(std::filesystem::path path, const RemoteFile& file);

  std::uint64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();

  // Whether the content has the expected digest. If not, it is cleared. If so, only move_to() may
  // follow.
  bool verify();
  void move_to(const std::filesystem::path& destination);

 private:
  struct FreeDigest {
    void operator()(evp_md_ctx_st* digest) const;
  };

  void start_digest();
  void count(std::string_view bytes);
  [[noreturn]] void fail_from_errno() const;

  std::filesystem::path path_;
  const RemoteFile& file_;
  OpenFile open_;
  std::unique_ptr<evp_md_ctx_st, FreeDigest> digest_;
  std::uint64_t size_ = 0;
};

}  // namespace pd::hub

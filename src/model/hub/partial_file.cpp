#include "model/hub/partial_file.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <span>
#include <vector>

#include "model/hub/cache.h"
#include "model/hub/names.h"

namespace pd::hub {

OpenFile::OpenFile(const std::filesystem::path& path)
    : descriptor_(::open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_writing(path, {errno, std::generic_category()});
}

OpenFile::~OpenFile() { ::close(descriptor_); }

void PartialFile::FreeDigest::operator()(evp_md_ctx_st* digest) const { EVP_MD_CTX_free(digest); }

PartialFile::PartialFile(std::filesystem::path path, const RemoteFile& file)
    : path_(std::move(path)), file_(file), open_(path_), digest_(EVP_MD_CTX_new()) {
  start_digest();
  const off_t held = ::lseek(open_.descriptor(), 0, SEEK_END);
  std::vector<char> block(1 << 20);
  while (size_ < held && held <= file_.size) {
    const ssize_t got = ::pread(open_.descriptor(), block.data(), block.size(), size_);
    if (got <= 0) break;
    count({block.data(), static_cast<std::size_t>(got)});
  }
  if (size_ != held) clear();
}

void PartialFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(open_.descriptor(), bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_from_errno();
    count(bytes.substr(0, written));
    bytes.remove_prefix(written);
  }
}

void PartialFile::clear() {
  if (::ftruncate(open_.descriptor(), 0) != 0) fail_from_errno();
  start_digest();
}

bool PartialFile::verify() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(digest_.get(), digest.data(), &length);
  if (fmt::format("{:02x}", fmt::join(std::span(digest.data(), length), "")) != file_.etag) {
    clear();
    return false;
  }
  return true;
}

void PartialFile::move_to(const std::filesystem::path& destination) {
  // The content reaches the disk before its name does, or a power cut could leave a hollow blob.
  if (::fsync(open_.descriptor()) != 0 || std::rename(path_.c_str(), destination.c_str()) != 0) {
    fail_from_errno();
  }
}

void PartialFile::start_digest() {
  const bool in_git = is_sha1(file_.etag);
  if (!digest_ || !EVP_DigestInit_ex(digest_.get(), in_git ? EVP_sha1() : EVP_sha256(), nullptr)) {
    fail("OpenSSL cannot compute the checksum of {}; check its configuration", file_.name);
  }
  if (in_git) count(fmt::format("blob {}{}", file_.size, '\0'));
  size_ = 0;
}

void PartialFile::count(std::string_view bytes) {
  EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

void PartialFile::fail_from_errno() const { fail_writing(path_, {errno, std::generic_category()}); }

}  // namespace pd::hub

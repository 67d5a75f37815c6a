#include "base/files.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>

#include "base/error.h"
#include "base/utf8.h"

namespace pd {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

std::string from_utf16(std::string_view bytes, bool big_endian, std::string_view source) {
  const auto unit = [&](std::size_t at) -> char32_t {
    if (at + 1 >= bytes.size()) fail("{} ends inside a UTF-16 character; save it again", source);
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (std::size_t at = 2; at < bytes.size(); at += 2) {
    char32_t code_point = unit(at);
    if ((code_point & 0xF800) == 0xD800) {
      const char32_t low = unit(at += 2);
      if (code_point >= 0xDC00 || (low & 0xFC00) != 0xDC00) {
        fail("{} is not valid UTF-16 at byte {}; save it as UTF-8", source, at - 2);
      }
      code_point = 0x10000 + ((code_point & 0x3FF) << 10) + (low & 0x3FF);
    }
    append_utf8(text, code_point);
  }
  return text;
}

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  const File opened(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"));
  std::FILE* file = path == "-" ? stdin : opened.get();
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (file && !std::feof(file) && !std::ferror(file)) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file));
    if (bytes.size() > kMaxReadBytes) {
      fail("{} is over the limit of {} MiB; is it the right file?", path.string(),
           kMaxReadBytes >> 20);
    }
  }
  if (!file || std::ferror(file)) {
    fail("cannot read {}: {}; check the path", path.string(), std::strerror(errno));
  }
  return bytes;
}

std::string decode_text(std::string bytes, std::string_view source) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    bytes = from_utf16(bytes, bytes[0] == '\xFE', source);
  }
  if (bytes.starts_with("%PDF-")) fail("{} is a PDF, not text; extract its text first", source);
  if (bytes.find('\0') != std::string::npos) {
    fail("{} is not text, as it has NUL bytes; give plain text, with a BOM if it is UTF-16",
         source);
  }
  if (const std::size_t valid = valid_utf8_prefix(bytes); valid < bytes.size()) {
    if (std::ranges::any_of(bytes, [](unsigned char byte) { return byte < '\a'; })) {
      fail("{} is binary data, not text; give plain text", source);
    }
    fail("{} is not valid UTF-8 at byte {}; save it as UTF-8", source, valid);
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  return bytes;
}

std::string read_text_file(const std::filesystem::path& path) {
  std::string text = decode_text(read_file(path), path == "-" ? "standard input" : path.string());
  std::size_t kept = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
  return text;
}

void refuse_lfs_pointer(std::string_view head, const std::filesystem::path& path) {
  if (head.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
         path.string());
  }
}

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  const std::string temporary = fmt::format("{}.{:x}.tmp", path.string(), std::random_device()());
  const File file(std::fopen(temporary.c_str(), "wbx"));
  if (!file || std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size() ||
      std::fflush(file.get()) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0) {
    const int cause = errno;
    if (file) ::unlink(temporary.c_str());
    fail("cannot write {}: {}", path.string(), std::strerror(cause));
  }
}

}  // namespace pd

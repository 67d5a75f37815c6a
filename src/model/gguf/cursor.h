#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/mapped_file.h"

namespace pd::gguf {

template <class E = Error>
[[noreturn]] void damaged(std::string_view file, std::string_view how) {
  fail<E>("{} {}; download it again", file, how);
}

// A name from a file, fit for a one-line message.
inline std::string excerpt(std::string_view name) {
  return fmt::format("{:?}", name.substr(0, 80));
}

// Reads a header's packed fields in order, and throws Error rather than pass its end.
class Cursor {
 public:
  static constexpr std::size_t kMaxHeaderBytes = std::size_t{256} << 20;

  // `file` names the bytes in errors. Both must outlive the cursor.
  Cursor(std::string_view bytes, std::string_view file)
      : rest_(bytes.substr(0, kMaxHeaderBytes)), file_(file) {}

  const char* position() const { return rest_.data(); }
  std::string_view file() const { return file_; }

  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) overrun();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class T>
  T read() {
    T value;
    const std::string_view field = take(sizeof(T));
    std::memcpy(&value, field.data(), field.size());
    return value;
  }

  std::string_view string() { return take(read<std::uint64_t>()); }

 private:
  [[noreturn]] void overrun() const {
    damaged<TruncatedError>(file_,
                            fmt::format("has a header that is cut short, damaged or over {} MiB",
                                        kMaxHeaderBytes >> 20));
  }

  std::string_view rest_;
  std::string_view file_;
};

}  // namespace pd::gguf

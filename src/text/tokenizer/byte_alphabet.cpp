#include "text/tokenizer/byte_alphabet.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

namespace pd::bpe {
namespace {

// Visible Latin-1 stands for itself; the other bytes take the characters from U+0100 on.
constexpr auto kAlphabet = [] {
  std::array<char32_t, 256> alphabet{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet[byte] = visible ? byte : spare++;
  }
  return alphabet;
}();

}  // namespace

std::string to_byte_alphabet(std::string_view bytes) {
  std::string spelling;
  for (const unsigned char byte : bytes) {
    if (kAlphabet[byte] < 0x80) {
      spelling += static_cast<char>(byte);
    } else {
      append_utf8(spelling, kAlphabet[byte]);
    }
  }
  return spelling;
}

std::optional<std::string> from_byte_alphabet(std::string_view spelling) {
  std::string bytes;
  for (std::size_t at = 0; at < spelling.size();) {
    const auto [code, length] = character_at(spelling, at);
    const auto byte = std::ranges::find(kAlphabet, code) - kAlphabet.begin();
    if (byte == std::ssize(kAlphabet)) return std::nullopt;
    bytes += static_cast<char>(byte);
    at += length;
  }
  return bytes;
}

std::string to_byte_token(unsigned char byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<char> from_byte_token(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) {
    return std::nullopt;
  }
  unsigned char byte = 0;
  const char* const end = &spelling[5];
  if (std::from_chars(&spelling[3], end, byte, 16).ptr != end) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace pd::bpe

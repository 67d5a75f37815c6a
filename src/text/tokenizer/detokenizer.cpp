#include "text/tokenizer/detokenizer.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/utf8.h"

namespace pd {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

// How many of `bytes`, which do not start with a whole character, could be the start of one.
std::size_t partial_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  std::size_t length = 1;
  for (const unsigned char byte : bytes.substr(1)) {
    if (byte < low || byte > high) break;
    ++length;
    low = 0x80;
    high = 0xBF;
  }
  return length;
}

}  // namespace

Detokenizer::Detokenizer(Tokenizer tokenizer, bool continues_text, std::vector<Token> shown)
    : tokenizer_(std::move(tokenizer)), shown_(std::move(shown)), started_(continues_text) {}

bool Detokenizer::hides(Token token) const {
  return tokenizer_.is_special(token) && std::ranges::count(shown_, token) == 0;
}

std::string Detokenizer::push(Token token) {
  if (hides(token)) return {};
  const std::string bytes = tokenizer_.token_bytes(token);
  if (bytes.empty()) return {};
  pending_ += std::exchange(started_, true) ? bytes : tokenizer_.token_bytes(token, true);
  return drain(false);
}

std::string Detokenizer::finish() { return drain(true); }

std::string Detokenizer::drain(bool at_end) {
  std::string text;
  std::string_view rest = pending_;
  while (true) {
    const std::size_t valid = valid_utf8_prefix(rest);
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    if (rest.empty()) break;
    const std::size_t partial = partial_length(rest);
    if (partial == rest.size() && !at_end) break;
    // Byte-level decoding replaces a broken character as a whole, byte fallback each of its bytes.
    append_utf8(text, kReplacement);
    rest.remove_prefix(partial == 0 || tokenizer_.has_byte_fallback() ? 1 : partial);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

}  // namespace pd

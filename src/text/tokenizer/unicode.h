#pragma once

#include <cstddef>
#include <string>
#include <string_view>

// What `tokenizers` asks of Unicode, with its answers. All text here must be valid UTF-8.
namespace pd::bpe {

struct Character {
  char32_t code = 0;
  std::size_t length = 0;  // in bytes
};

// The character that starts at byte `at`, and the one that ends just before it.
Character character_at(std::string_view text, std::size_t at);
Character character_before(std::string_view text, std::size_t at);

bool is_white_space(char32_t code);
bool is_number(char32_t code);

// Normalization form C as of Unicode 9, which is what `tokenizers` has.
std::string to_nfc(std::string_view text);

}  // namespace pd::bpe

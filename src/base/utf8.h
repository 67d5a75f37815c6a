#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace pd {

// The length of the longest prefix of `bytes` that is valid UTF-8.
std::size_t valid_utf8_prefix(std::string_view bytes);

// Appends the encoding of a Unicode scalar value.
void append_utf8(std::string& text, char32_t code_point);

// With `between` only if neither is empty.
void append(std::string& text, std::string_view more, std::string_view between);

std::string lower_case(std::string_view text);  // ASCII only

}  // namespace pd

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/chat/jinja/limits.h"
#include "text/marked_text.h"

// Python's string operations, on valid UTF-8. A character is a code point.
namespace pd::jinja {

inline constexpr std::size_t kNotFound = std::string_view::npos;

// Remove one character from text that is not empty, and return it.
char32_t pop_front(std::string_view& text);
char32_t pop_back(std::string_view& text);
// The same, but they return its bytes.
std::string_view take_front(std::string_view& text);
std::string_view take_back(std::string_view& text);

std::string encode(char32_t character);
std::size_t count_characters(std::string_view text);
// The byte at which character number `index` starts, or the text's size.
std::size_t byte_offset(std::string_view text, std::size_t index);

bool is_space(char32_t character);
bool is_digit(char32_t character);
bool is_letter(char32_t character);
bool is_printable(char32_t character);

std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);

enum class Case { kLower, kUpper, kCapitalized, kTitle };
std::string change_case(std::string_view text, Case wanted);

// The first and the last occurrence, or kNotFound. They pay for each comparison, as a search can
// take quadratic time.
std::size_t find_text(std::string_view text, std::string_view part, Budget& budget);
std::size_t find_last_text(std::string_view text, std::string_view part, Budget& budget);

// Replaces the first `count` occurrences, or all of them if it is negative.
MarkedText replace_text(const MarkedText& whole, std::string_view from, const MarkedText& to,
                        std::int64_t count, Budget& budget);

MarkedText escape_html(const MarkedText& marked);

// The number that all of `text` spells, if any. Throws Error for an integer beyond 64 bits.
std::optional<std::int64_t> parse_integer(std::string_view text, int base);
std::optional<double> parse_real(std::string_view text);

// They append, but throw Error rather than pass the limit on a value's size.
void append(std::string& text, std::string_view more);
void append(MarkedText& text, const MarkedText& more);

}  // namespace pd::jinja

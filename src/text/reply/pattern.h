#pragma once

#include <string_view>
#include <vector>

#include "text/reply/syntax.h"
#include "text/reply/tool_table.h"

namespace pd {

inline constexpr std::string_view kSpaces = " \t\r\n";

constexpr bool is_space(char byte) { return kSpaces.find(byte) != std::string_view::npos; }
constexpr bool is_slot(char byte) { return byte > 0 && byte < '\t'; }
constexpr bool is_word_byte(char byte) {
  return (byte >= '0' && byte <= '9') || ((byte | 32) >= 'a' && (byte | 32) <= 'z') || byte == '_';
}

std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);

// Cuts a pattern into markers such as <think> and [ARGS], words, slots and single other bytes. Each
// has the white space before it.
std::vector<std::string_view> units_of(std::string_view pattern);
bool is_marker(std::string_view unit);

// What gives a pattern away: its first marker, or else all before its first space or slot.
std::string_view lead_of(std::string_view pattern);

struct Match {
  enum Status { kNo, kSoFar, kYes };  // kSoFar: more text would tell

  Status status = kNo;
  std::size_t length = 0;  // up to the pattern's last byte that is not white space
  const ToolTable::Entry* tool = nullptr;
  std::string_view key;
};

// Whether `text` starts as `pattern` does. It looks at no more than a few kilobytes.
Match match(std::string_view pattern, std::string_view text, const ToolTable* tools = nullptr);

// Whether `text` ends as a pattern without slots does.
bool ends_as(std::string_view pattern, std::string_view text);

}  // namespace pd

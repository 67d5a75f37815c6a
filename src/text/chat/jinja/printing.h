#pragma once

#include <optional>
#include <string>

#include "text/chat/jinja/value.h"

// Values as Python prints them. What Python would print with a memory address throws Error.
namespace pd::jinja {

std::string to_text(const Value& value);   // str
std::string to_repr(const Value& value);   // repr
MarkedText to_marked(const Value& value);  // str, with its origins

struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget);  // json.dumps

}  // namespace pd::jinja

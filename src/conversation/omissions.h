#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

#include "base/json.h"
#include "text/reply/dialect.h"

namespace pd {

// A part of a conversation that the template has no place for.
struct Omission {
  std::size_t message = 0;
  const char* key = "";  // "content" or "tool_calls"

  std::string name() const { return fmt::format("messages[{}].{}", message, key); }
};

// Renders the conversation with a numbered tag for each text and each call, and looks for the tags.
std::vector<Omission> find_omissions(const Dialect& dialect, OrderedJson conversation);

}  // namespace pd

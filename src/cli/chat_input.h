#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cli/line_editor.h"

namespace pd::cli {

struct ChatInput {
  std::string text;
  bool literal = false;  // pasted or quoted
};

// The next message or command, or nothing at the end of input. A line that ends in a backslash goes
// on, and at a terminal so does all between """ and """; neither counts if it was pasted. Ctrl-C at
// a terminal gives an empty message.
std::optional<ChatInput> read_chat_input(LineEditor& editor);

}  // namespace pd::cli

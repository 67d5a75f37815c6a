#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "text/grammar/grammar.h"

// A conversation, in no protocol's terms.
namespace pd {

struct ToolCall {
  std::optional<std::string> id;
  std::string name;
  OrderedJson arguments;  // an object, or the text of a call that was cut short
};

struct Turn {
  std::string role;  // "system", "user", "assistant" or "tool"
  std::string content;
  std::optional<std::string> name;
  std::optional<std::string> reasoning;
  std::vector<ToolCall> calls;
  std::optional<std::string> call_id;  // that a tool's turn answers
};

struct Tool {
  // Whether a call that is not forced is held to the schema too. kIfPossible is never an error.
  enum class Strict { kNo, kIfPossible, kYes };

  std::string name;
  OrderedJson definition;  // as templates take it: {"type": "function", "function": {...}}
  bool callable = true;    // now; the others are only shown
  Strict strict = Strict::kNo;
};

struct Chat {
  std::vector<Turn> turns;
  std::vector<Tool> tools;
  bool must_call = false;
  bool several_calls = true;
  std::optional<Grammar> constraint;  // on the answer's text
  // For the template, as ChatTemplate::render takes them; `continue_final_message` is one.
  OrderedJson variables = OrderedJson::object();
};

// An error in one part of a Chat, which is named as in "tools" or "messages[2].content".
class ChatError : public Error {
 public:
  ChatError(std::string part_name, std::string_view complaint)
      : Error(fmt::format("{} {}", part_name, complaint)), part(std::move(part_name)) {}

  std::string part;
};

}  // namespace pd

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "cli/console.h"
#include "engine/engine.h"

// From the command line's words to a request.
namespace pd::cli {

// The file that holds the input, if it is not an argument: --file, or standard input when that is
// not a terminal. Throws UsageError if there is no input at all.
std::optional<std::string> input_file(const PromptArguments& prompt);

// The prompt's text as UTF-8 without a BOM; "" if it is given as ids.
std::string read_prompt(const PromptArguments& prompt);

struct Prompt {
  std::vector<Token> ids;
  std::vector<Message> messages;  // that the ids stand for; none if no chat template was applied
};

Prompt encode_prompt(const std::string& text, const PromptArguments& prompt, ModelText& model,
                     Console& console);

// The system message, if there is one.
std::vector<Message> opening_messages(const PromptArguments& prompt);

}  // namespace pd::cli

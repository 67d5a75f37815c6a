#pragma once

#include <string>
#include <vector>

#include "cli/arguments.h"
#include "cli/console.h"
#include "engine/engine.h"

// From the command line's words to a request.
namespace pd::cli {

struct Prompt {
  std::vector<Token> ids;
  std::vector<Message> messages;  // that the ids stand for; none if no chat template was applied
};

Prompt encode_prompt(const std::string& text, const PromptArguments& prompt, ModelText& model,
                     Console& console);

// The system message, if there is one.
std::vector<Message> opening_messages(const PromptArguments& prompt);

}  // namespace pd::cli

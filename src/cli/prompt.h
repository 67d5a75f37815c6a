#pragma once

#include <string>

#include "cli/arguments.h"
#include "cli/console.h"
#include "conversation/prompter.h"

// From the command line's words to a prompt.
namespace pd::cli {

// Through the chat template, unless the arguments say otherwise or the model has none.
Prompt make_prompt(std::string text, const PromptArguments& arguments, const Prompter& prompter,
                   const ContextLimit& context, Console& console);

// With the system message, if there is one.
Chat opening_chat(const PromptArguments& arguments);

}  // namespace pd::cli

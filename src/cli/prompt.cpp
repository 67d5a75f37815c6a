#include "cli/prompt.h"

namespace pd::cli {

Prompt make_prompt(std::string text, const PromptArguments& arguments, const Prompter& prompter,
                   const ContextLimit& context, Console& console) {
  if (!arguments.ids.empty()) return {arguments.ids};
  prompter.tokenizer();  // its lack is the first thing to mend
  if (!arguments.raw && (arguments.system || prompter.has_chat_template())) {
    Chat chat = opening_chat(arguments);
    chat.turns.push_back({"user", std::move(text)});
    return prompter.prompt(chat, context);
  }
  if (!arguments.raw)
    console.warn("the model has no chat template, so it continues the prompt as with --raw");
  return prompter.prompt(std::move(text), true, context);
}

Chat opening_chat(const PromptArguments& arguments) {
  if (!arguments.system) return {};
  return {.turns = {{"system", *arguments.system}}};
}

}  // namespace pd::cli

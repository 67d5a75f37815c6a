#include "cli/prompt.h"

#include "api/access.h"

namespace pd::cli {

Prompt encode_prompt(const std::string& text, const PromptArguments& prompt, ModelText& model,
                     Console& console) {
  if (!prompt.ids.empty()) return {prompt.ids};
  const Tokenizer& tokenizer = model.tokenizer();
  if (!prompt.raw && (prompt.system || model.has_chat_template())) {
    std::vector<Message> messages = opening_messages(prompt);
    messages.push_back({"user", text});
    return {encode_chat(messages, model), messages};
  }
  if (!prompt.raw)
    console.warn("the model has no chat template, so it continues the prompt as with --raw");
  return {tokenizer.encode(text, true)};
}

std::vector<Message> opening_messages(const PromptArguments& prompt) {
  if (!prompt.system) return {};
  return {{"system", *prompt.system}};
}

}  // namespace pd::cli

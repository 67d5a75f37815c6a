#include "cli/prompt.h"

#include <unistd.h>

#include "api/access.h"
#include "base/error.h"
#include "base/files.h"

namespace pd::cli {

std::optional<std::string> input_file(const PromptArguments& prompt) {
  if (prompt.text || prompt.file) return prompt.file;
  if (::isatty(STDIN_FILENO)) fail<UsageError>("give the text as an argument, or with --file");
  return "-";
}

std::string read_prompt(const PromptArguments& prompt) {
  if (!prompt.ids.empty()) return "";
  const std::optional<std::string> file = input_file(prompt);
  std::string text = file ? read_text_file(*file) : decode_text(*prompt.text, "the prompt");
  if (text.empty() && !prompt.text && !prompt.file) {
    fail<UsageError>("there is no prompt; give one as an argument, or with --file or --ids");
  }
  return text;
}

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

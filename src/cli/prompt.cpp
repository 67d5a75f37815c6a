#include "cli/prompt.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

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
    return {encode_chat(prompt.system, {{"user", text}}, model), false};
  }
  if (!prompt.raw)
    console.warn("the model has no chat template, so it continues the prompt as with --raw");
  return {tokenizer.encode(text, true)};
}

std::vector<Token> encode_chat(const std::optional<std::string>& system,
                               const std::vector<Message>& messages, ModelText& model) {
  OrderedJson conversation = OrderedJson::array();
  if (system) conversation.push_back({{"role", "system"}, {"content", *system}});
  for (const auto& [role, content] : messages)
    conversation.push_back({{"role", role}, {"content", content}});
  return model.tokenizer().encode(model.render(conversation), false);
}

Request make_request(Engine& engine, const Arguments& arguments, std::vector<Token> prompt) {
  Request request = engine.default_request();
  request.prompt = std::move(prompt);
  request.max_tokens = arguments.answer.max_tokens.value_or(request.max_tokens);
  request.sampling = arguments.sampling.applied_to(request.sampling);
  request.logprobs = arguments.answer.logprobs;
  if (arguments.answer.ignore_eos) request.eos.clear();
  return request;
}

}  // namespace pd::cli

#include "server/tokens.h"

#include <nlohmann/json.hpp>

#include "server/request.h"

namespace pd::server {

std::string spell(const Field& ids, const ServedModel& model) {
  const int vocab = std::max(model.tokenizer.size(), model.engine.model().spec.vocab);
  std::string text;
  bool opens_text = true;
  for (const Token id : ids.tokens()) {
    if (id >= vocab) ids.refuse(fmt::format("must hold token ids below {}", vocab));
    text += model.tokenizer.token_bytes(id, opens_text);
    opens_text &= model.tokenizer.is_special(id);
  }
  return text;
}

// vLLM calls the text `prompt`, and llama.cpp calls it `content` and adds no BOS unless asked.
OrderedJson tokenize(const Field& body, const ServedModel& model) {
  std::vector<Token> ids;
  if (body["messages"]) {
    ids = model.tokenizer.encode(render_chat(body, model), false);
  } else if (body["content"]) {
    ids = model.tokenizer.encode(body["content"].text(), body["add_special"].flag_or(false));
  } else {
    ids = model.tokenizer.encode(body["prompt"].text(), body["add_special_tokens"].flag_or(true));
  }
  return {{"tokens", ids}, {"count", ids.size()}, {"max_model_len", model.llm.context()}};
}

OrderedJson detokenize(const Field& body, const ServedModel& model) {
  const std::string text = spell(body["tokens"], model);
  return {{"prompt", text}, {"content", text}};
}

}  // namespace pd::server

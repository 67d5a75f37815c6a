#include "server/tokens.h"

#include <nlohmann/json.hpp>

#include "server/http.h"
#include "server/refused_fields.h"
#include "server/request.h"

namespace pd::server {
namespace {}  // namespace

std::string spell(const Field& ids, const ServedModel& model) {
  const int vocab = std::max(model.tokenizer().size(), model.engine().model().spec.vocab);
  std::string text;
  bool opens_text = true;
  for (const Token id : ids.tokens()) {
    if (id >= vocab) ids.refuse(fmt::format("must hold token ids below {}", vocab));
    text += model.tokenizer().token_bytes(id, opens_text);
    if (text.size() > kMaxBodyBytes) {
      ids.refuse(fmt::format("may spell {} MiB of text at most", kMaxBodyBytes >> 20));
    }
    opens_text &= model.tokenizer().is_special(id);
  }
  return text;
}

// vLLM calls the text `prompt`, and llama.cpp calls it `content` and adds no BOS unless asked.
OrderedJson tokenize(const Field& body, const ServedModel& model) {
  refuse_unless(body["parse_special"], "[true]");
  const Field input = body[body["messages"] ? "messages" : body["content"] ? "content" : "prompt"];
  Encoded encoded;
  if (body["messages"]) {
    const Prompter& prompter = model.responder->prompter();
    encoded = prompter.encode_chat(prompter.render(read_chat(body, model)), kMaxCountedTokens);
  } else {
    const bool add_special = body["content"] ? body["add_special"].flag_or(false)
                                             : body["add_special_tokens"].flag_or(true);
    encoded = model.tokenizer().encode({input.text(), Origin::kTemplate},
                                       {.add_special = add_special, .limit = kMaxCountedTokens});
  }
  if (encoded.over_limit)
    input.refuse(fmt::format("may come to {} tokens at most", kMaxCountedTokens));
  return {{"tokens", encoded.ids},
          {"count", encoded.ids.size()},
          {"max_model_len", model.engine().context()}};
}

OrderedJson detokenize(const Field& body, const ServedModel& model) {
  const std::string text = spell(body["tokens"], model);
  return {{"prompt", text}, {"content", text}};
}

}  // namespace pd::server

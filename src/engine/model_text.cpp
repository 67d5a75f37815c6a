#include "engine/model_text.h"

#include "base/error.h"

namespace pd {

bool ModelText::has_tokenizer() const {
  return use_bytes_ || std::filesystem::exists(folder_ / "tokenizer.json");
}

const Tokenizer& ModelText::tokenizer() {
  if (!tokenizer_) tokenizer_ = use_bytes_ ? Tokenizer::bytes() : Tokenizer::load(folder_);
  return *tokenizer_;
}

bool ModelText::has_chat_template() {
  if (!template_) template_ = ChatTemplate::load(folder_, replacement_);
  return template_.has_value();
}

std::string ModelText::render(const OrderedJson& conversation) {
  if (!has_chat_template()) {
    fail("{} has no chat template; pass --chat-template FILE, or use `run --raw`",
         folder_.string());
  }
  return template_->render(conversation);
}

}  // namespace pd

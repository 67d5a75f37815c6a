#include "engine/model_text.h"

#include "base/error.h"
#include "engine/gguf_text.h"
#include "model/gguf/gguf.h"

namespace pd {

ModelText::ModelText(std::filesystem::path path, const EngineOptions& options)
    : path_(std::move(path)),
      gguf_(gguf::is_file(path_) ? gguf::File::open_first(path_) : nullptr),
      replacement_(options.chat_template),
      use_bytes_(options.weights.random),
      has_tokenizer_(use_bytes_ || (gguf_ ? gguf::has_tokenizer(*gguf_)
                                          : std::filesystem::exists(path_ / "tokenizer.json"))) {}

const Tokenizer& ModelText::tokenizer() {
  if (!tokenizer_) {
    tokenizer_ = use_bytes_ ? Tokenizer::bytes()
                 : gguf_    ? gguf::read_tokenizer(*gguf_)
                            : Tokenizer::load(path_);
  }
  return *tokenizer_;
}

bool ModelText::has_chat_template() {
  if (!template_) {
    template_ = gguf_ ? gguf::read_chat_template(*gguf_, replacement_)
                      : ChatTemplate::load(path_, replacement_);
  }
  return template_.has_value();
}

const ChatTemplate& ModelText::chat_template() {
  if (!has_chat_template()) {
    fail("{} has no chat template; pass --chat-template FILE, or use `run --raw`", path_.string());
  }
  return *template_;
}

}  // namespace pd

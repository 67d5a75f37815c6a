#pragma once

#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "conversation/chat.h"
#include "conversation/context_limit.h"
#include "engine/model_text.h"
#include "text/reply/dialect.h"
#include "text/reply/reply.h"

namespace pd {

// Tokens to go on from, and how to read what comes after them.
struct Prompt {
  std::vector<Token> ids;
  std::optional<ReplyFormat> format;  // none if the answer is plain text
  bool continues_text = true;         // so the answer keeps a leading space
  std::optional<Grammar> grammar;
  bool text_is_free = true;        // the grammar, if any, holds only calls
  std::vector<std::string> notes;  // a line for each thing that the model will not see
  std::vector<int> branch_points;  // as Request::checkpoint_hints
};

// Makes a model's prompts. It reads the tokenizer and the chat template at once, so what happens to
// their files later does not matter. Any thread may use it, and its functions throw Error.
class Prompter {
 public:
  // `eos` has the ids that the model's config lists.
  explicit Prompter(ModelText& model, const std::vector<Token>& eos = {});

  bool has_tokenizer() const { return tokenizer_.has_value(); }
  const Tokenizer& tokenizer() const;
  bool has_chat_template() const;
  bool is_control(Token token) const { return !may_spell(spellers_, Origin::kInput, token); }
  // The special tokens that mark up a reply, and so have to be decoded.
  const std::vector<Token>& markup_tokens() const { return markup_tokens_; }

  // For the assistant's next turn. Only the template's own text gives control tokens, and a chat
  // that the template would cut is refused.
  Prompt prompt(const Chat& chat, const ContextLimit& context) const;
  // For going on with a text, in which control tokens may be spelled out.
  Prompt prompt(std::string text, bool add_special, const ContextLimit& context) const;

  // For looking at a prompt: whatever the template makes of the conversation, and its tokens.
  MarkedText render(const OrderedJson& conversation) const;
  MarkedText render(const Chat& chat, std::vector<std::string>* notes = nullptr) const;
  Encoded encode_chat(const MarkedText& text, std::size_t limit = SIZE_MAX) const;

 private:
  const Dialect& dialect() const;
  OrderedJson conversation_of(const Chat& chat) const;
  ReplyFormat format_after(const MarkedText& text, const Chat& chat) const;

  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> template_;
  // Why each is missing. A prompt of ids needs neither, and a raw prompt no template.
  std::exception_ptr no_tokenizer_;
  std::exception_ptr no_template_;
  bool template_is_broken_ = false;

  std::vector<Origin> spellers_;
  std::optional<Dialect> dialect_;  // with the template
  std::vector<Token> markup_tokens_;
  bool has_think_token_ = false;
};

}  // namespace pd

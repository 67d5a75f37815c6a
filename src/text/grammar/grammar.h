#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/types.h"
#include "text/reply/syntax.h"

namespace pd {

class Tokenizer;

namespace grammar {
struct Rules;
struct TokenTables;
}  // namespace grammar

// A vocabulary, arranged for making masks. Build it once: it never changes, and threads share it.
class TokenIndex {
 public:
  // `vocab` is the model's, and may exceed the tokenizer's size. Throws Error if no `eos` lies in
  // it. `markers` are the special tokens that may spell a reply's markup.
  TokenIndex(const Tokenizer& tokenizer, int vocab, std::vector<Token> eos,
             std::span<const Token> markers = {});

 private:
  friend class Matcher;
  std::shared_ptr<const grammar::TokenTables> tables_;
};

// The texts that a reply may be. Immutable, and cheap to copy.
class Grammar {
 public:
  // One JSON value that satisfies `schema`; {"type": "object"} is any object. Throws UsageError,
  // naming the keyword and its place, for a schema that is malformed, passes a limit, can be
  // neither enforced nor checked, or allows nothing.
  static Grammar json(const OrderedJson& schema);

  // Exactly one of `texts`. Throws UsageError if there is none, or for a limit.
  static Grammar one_of(std::span<const std::string> texts);

  // A call to any of `tools`, which is OpenAI's array, or with `several` as many as the syntax has
  // room for. Throws as json() does, and for a syntax without calls.
  static Grammar tool_calls(const ReplySyntax& syntax, const OrderedJson& tools, bool several);

  // Any text, but from where a ReplyParser would see a call open, only what tool_calls() allows.
  static Grammar text_or_tool_calls(const ReplySyntax& syntax, const OrderedJson& tools,
                                    bool several);

  // Whatever `a` or `b` allows.
  static Grammar either(const Grammar& a, const Grammar& b);

  // The same, after what the model opens an answer with.
  Grammar as_answer(const ReplySyntax& syntax) const;

  // The same, after a thought of free text. Unless it is `already_open`, the thought is optional.
  Grammar after_thinking(const ReplySyntax& syntax, bool already_open) const;

  // Whether the masks alone make sure that a whole text satisfies its schema.
  bool is_exact() const;
  // Otherwise this does, for a tool's arguments, or with no `tool` for the answer. Throws Error,
  // naming the keyword that the JSON breaks.
  void check(std::string_view json, std::string_view tool = {}) const;

 private:
  friend class Matcher;
  explicit Grammar(grammar::Rules rules);

  std::shared_ptr<const grammar::Rules> rules_;
};

// One reply's way through a grammar. For one thread at a time. A copy goes its own way, on any
// thread, and the two share the masks that either has made.
class Matcher {
 public:
  Matcher(Grammar grammar, std::shared_ptr<const TokenIndex> index);

  // The tokens that may come next: token t is bit t % 32 of word t / 32, in ceil(vocab / 32) words.
  // EOS is there only when the text is complete, and alone when nothing can follow. Never empty:
  // throws Error if the vocabulary cannot spell any continuation.
  std::vector<std::uint32_t> allowed();

  // Throws Error, and changes nothing, for a token that is not allowed.
  void accept(Token token);

  // The longest tokens that spell the text that must come next; none where there is a choice.
  std::vector<Token> forced();

 private:
  class Shared;
  struct Place;
  std::shared_ptr<Shared> shared_;
  std::shared_ptr<const Place> place_;
};

}  // namespace pd

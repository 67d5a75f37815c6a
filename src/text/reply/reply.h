#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"
#include "text/reply/tool_style.h"

namespace pd {

class ChatTemplate;
class Tokenizer;

// Renders a conversation with a call through the template, and looks at what it wrote. kNone if
// the template ignores tools, fails, or writes calls in a way that ReplyParser cannot read.
// Mistral's templates want call ids of nine characters, and Llama 3's only one call in a turn.
ToolStyle find_tool_style(const ChatTemplate& chat_template);

// Whether a rendered prompt ends inside <think>.
bool opens_thinking(std::string_view prompt);
// Whether it ends with </think>, as when a template turns thinking off with an empty thought.
bool closes_thinking(std::string_view prompt);

// The special tokens that ReplyParser must see, such as [TOOL_CALLS]: give them to Detokenizer.
std::vector<Token> marker_tokens(const Tokenizer& tokenizer);

struct ReplyFormat {
  ToolStyle tools = ToolStyle::kNone;   // kNone: look for no calls
  std::vector<std::string> tool_names;  // a call to anything else is content
  bool starts_thinking = false;
  bool may_think = true;  // if it does not start so; otherwise <think> is text like any other
  // White space in the content is given at once, even if a call should follow.
  bool eager_spaces = false;
  bool gives_markup = false;  // what surrounds the reasoning comes as kMarkup, and is not dropped
};

struct ReplyDelta {
  enum class Kind { kContent, kReasoning, kCallName, kCallArguments, kMarkup };
  Kind kind;         // kCallName opens the next call, and holds its whole name
  std::string text;  // never empty
};

// Splits one reply into reasoning, content and calls as it arrives. Arguments are the JSON text
// that the model wrote. Pieces of valid UTF-8 give deltas of valid UTF-8, and where the pieces are
// cut does not change the joined result. Whitespace next to a marker is dropped. What turns out
// not to be a call comes back as content.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  std::vector<ReplyDelta> push(std::string_view piece);

  // What was held back. Call it once, after the last piece.
  std::vector<ReplyDelta> finish();

  // Whether the text so far ends inside a thought.
  bool thinking() const;

  // Whether there is at least one call, and none was cut short.
  bool calls_complete() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace pd

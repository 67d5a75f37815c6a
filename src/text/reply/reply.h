#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/syntax.h"
#include "text/reply/tool_table.h"

namespace pd {

struct ReplyFormat {
  std::shared_ptr<const ReplySyntax> syntax = std::make_shared<ReplySyntax>();
  std::shared_ptr<const ToolTable>
      tools;  // null to look for no calls; a call to another is content
  bool starts_thinking = false;
  bool may_think = true;  // if it does not start so; otherwise the marker is text like any other
  // White space in the content is given at once, even if a call should follow.
  bool eager_spaces = false;
  bool gives_markup = false;  // what surrounds the reasoning comes as kMarkup, and is not dropped
};

struct ReplyDelta {
  enum class Kind { kContent, kReasoning, kCallName, kCallArguments, kMarkup };
  Kind kind;         // kCallName opens the next call, and holds its whole name
  std::string text;  // never empty
};

// Splits one reply into reasoning, content and calls as it arrives. A call's arguments add up to a
// valid JSON object, unless it is cut short. Pieces of valid UTF-8 give deltas of valid UTF-8, and
// where the pieces are cut does not change the joined result. White space next to a marker is
// dropped. What turns out not to be a call comes back as content.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  std::vector<ReplyDelta> push(std::string_view piece);

  // What was held back. Call it once, after the last piece. If the model ended the reply itself,
  // calls at the end of a thought that it never closed count as made.
  std::vector<ReplyDelta> finish(bool by_the_model = true);

  // Whether the text so far ends inside a thought.
  bool thinking() const;

  // Whether there is at least one call, and none was cut short.
  bool calls_complete() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace pd

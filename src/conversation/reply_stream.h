#pragma once

#include <map>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "base/error.h"
#include "engine/generation.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/stop_filter.h"

namespace pd {

struct ReplyEnd {
  Answer answer;
  bool calls_tools = false;  // it ended of itself, with at least one call and none cut short
  int reasoning_tokens = 0;  // with their markers
  std::string stop;          // the stop string that ended it, if one did
};

// A token comes before the text that it completes, and an end token does not come at all. The last
// event is a ReplyEnd.
using ReplyEvent = std::variant<OutputToken, ReplyDelta, ReplyEnd>;

// How tokens are read as a reply.
struct ReplyRules {
  std::optional<Detokenizer> detokenizer;  // without one, there are only tokens
  std::optional<ReplyFormat> format;       // without one, all text is content
  std::optional<Grammar> to_check;         // one whose masks leave something to check at the end
  std::vector<Token> end_tokens;
  // Stop strings end the content, and never the reasoning or a call.
  StopFilter stops{{}};
  // The special tokens in stop strings, and their text, which only the stop strings see.
  std::map<Token, std::string> hidden;
  bool ends_with_prompt = false;  // no token of the answer is wanted
};

// An answer that breaks its schema. The message quotes the schema, so it is not for a log.
class SchemaBreach : public Error {
 public:
  using Error::Error;
};

// One answer as it is written. Dropping it cancels it. For one thread at a time.
class ReplyStream {
 public:
  ReplyStream(std::unique_ptr<Generation> generation, ReplyRules rules);

  // Some or all of what has happened, after waiting up to `patience` for something to. Call it
  // until a ReplyEnd comes. Throws Error if the answer failed, or breaks its schema.
  std::vector<ReplyEvent> poll(std::chrono::microseconds patience);
  // The reply ends soon, with what has been written.
  void cancel() { generation_->cancel(); }

 private:
  bool take(const OutputToken& token);
  void read(const std::string& text);
  void pass(ReplyDelta delta);
  void show(std::string content);
  void check() const;
  ReplyEnd conclude(Answer answer);

  std::unique_ptr<Generation> generation_;
  ReplyRules rules_;
  std::optional<ReplyParser> parser_;
  std::string content_;  // this and the calls are kept only to be checked
  std::vector<std::pair<std::string, std::string>> calls_;  // name and arguments
  int reasoning_tokens_ = 0;
  std::vector<ReplyEvent> events_;
};

}  // namespace pd

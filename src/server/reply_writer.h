#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "conversation/reply_stream.h"
#include "server/api_error.h"

namespace pd::server {

// Gets a document piece by piece.
using Sink = std::function<void(std::string_view)>;

// In tokens. A prompt counts once, however many choices it has.
struct Usage {
  std::size_t prompt = 0;
  std::size_t cached = 0;  // of the prompt
  std::size_t output = 0;
  std::size_t reasoning = 0;  // of the output
};

// In the words of OpenAI's chat API, which the log uses too.
inline const char* finish_reason(const ReplyEnd& end) {
  if (end.answer.outcome.finish != Finish::kStop) return "length";
  return end.calls_tools ? "tool_calls" : "stop";
}

// Puts a request's answers in one protocol's form, whole or as server-sent events.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual void add(std::size_t /*choice*/, const OutputToken& /*token*/) {}
  virtual void add(std::size_t choice, const ReplyDelta& delta) = 0;
  // `end` outlives the writer.
  virtual void end(std::size_t choice, const ReplyEnd& end) = 0;
  // Once every choice has ended.
  virtual void finish(const Usage& usage) = 0;

  // For a stream: the events since the last call, one for a second without any, and a last one.
  virtual std::string take_events() = 0;
  virtual std::string keep_alive() { return ": keep-alive\n\n"; }
  virtual std::string failure(const ApiError& error) = 0;

  // Otherwise, after `finish`.
  virtual void write_whole(const Sink& sink) const = 0;
};

}  // namespace pd::server

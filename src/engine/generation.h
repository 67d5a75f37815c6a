#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/scheduler.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/stop_filter.h"

namespace pd {

class TraceLog;

// How an answer's tokens become text.
struct TextOptions {
  const Tokenizer* tokenizer = nullptr;  // without one, the text is empty
  bool continues_text = false;           // a raw completion, which keeps its leading space
  std::vector<std::string> stops;        // each ends the answer, and is not part of it

  std::vector<Token> shown;  // special tokens whose text is kept

  // All are optional, and called on the thread that waits for the answer.
  std::function<void(const OutputToken&)> on_token;     // before its text; not for an EOS
  std::function<void(std::string_view piece)> on_text;  // each piece is valid UTF-8
  std::function<bool()> interrupted;                    // polled; true cancels
};

struct Answer {
  std::string text;
  std::vector<OutputToken> tokens;  // with the EOS, if one ended it
  Outcome outcome;
  Clock::time_point submitted;
  double ttft_ms = 0;
  double decode_tok_s = 0;  // over the tokens after the first
};

// A request that is under way. Dropping it cancels it. It must not outlive its scheduler.
class Generation {
 public:
  // Throws Error for a request that cannot run.
  Generation(Scheduler& scheduler, Request request, TraceLog* trace = nullptr);
  ~Generation();
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;

  // Streams the answer until it ends. Call it once. Throws Error if the request failed.
  Answer wait(const TextOptions& options);

  // The same in parts: streams what has arrived, after waiting up to `patience` for something to.
  // Call it with the same options until it gives the answer.
  std::optional<Answer> poll(const TextOptions& options, std::chrono::microseconds patience);

 private:
  void take(OutputToken token, const TextOptions& options);
  void show(const std::string& piece, const TextOptions& options);
  Answer conclude(Outcome outcome, const TextOptions& options);

  Scheduler& scheduler_;
  TraceLog* trace_;
  std::vector<Token> eos_;
  Answer answer_;
  Scheduler::Events events_;
  std::optional<Detokenizer> detokenizer_;
  std::optional<StopFilter> filter_;
};

}  // namespace pd

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/scheduler.h"
#include "text/tokenizer/tokenizer.h"

namespace pd {

// How an answer's tokens become text.
struct TextOptions {
  const Tokenizer* tokenizer = nullptr;  // without one, the text is empty
  bool continues_text = false;           // a raw completion, which keeps its leading space
  std::vector<std::string> stops;        // each ends the answer, and is not part of it

  // Both are optional, and called on the thread that waits for the answer.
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
  Generation(Scheduler& scheduler, Request request);
  ~Generation();
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;

  // Streams the answer until it ends. Call it once. Throws Error if the request failed.
  Answer wait(const TextOptions& options);

 private:
  Scheduler& scheduler_;
  std::vector<Token> eos_;
  Clock::time_point submitted_;
  Scheduler::Events events_;
};

}  // namespace pd

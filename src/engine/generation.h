#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "scheduler/scheduler.h"

namespace pd {

class TraceLog;

struct Answer {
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

  // Optional. Gets each token, on the thread that waits. If it returns false, the answer stops with
  // that token.
  using OnToken = std::function<bool(const OutputToken&)>;

  // Waits until the answer ends. Call it once. Throws Error if the request failed.
  Answer wait();
  // The same in parts: takes some of what has arrived, after waiting up to `patience` for something
  // to. Call it until it gives the answer.
  std::optional<Answer> poll(const OnToken& on_token, std::chrono::microseconds patience);

  void cancel() { scheduler_.cancel(events_); }

 private:
  Answer conclude(Outcome outcome);

  Scheduler& scheduler_;
  TraceLog* trace_;
  Answer answer_;
  Scheduler::Events events_;
  bool stopped_ = false;
};

}  // namespace pd

#include "engine/generation.h"

#include <utility>

#include "base/error.h"
#include "engine/trace_log.h"

namespace pd {

Generation::Generation(Scheduler& scheduler, Request request, TraceLog* trace)
    : scheduler_(scheduler),
      trace_(trace),
      answer_{.submitted = Clock::now()},
      events_(scheduler.submit(std::move(request))) {}

Generation::~Generation() { cancel(); }

Answer Generation::wait() {
  while (true) {
    if (std::optional answer = poll({}, std::chrono::seconds(1))) return std::move(*answer);
  }
}

std::optional<Answer> Generation::poll(const OnToken& on_token,
                                       std::chrono::microseconds patience) {
  // So that a reader who has fallen behind does not turn the whole backlog into text at once.
  constexpr int kMaxTokens = 64;
  for (int taken = 0; taken < kMaxTokens; ++taken) {
    std::optional<Event> event = events_->pop_within(std::exchange(patience, {}));
    if (!event) break;
    if (auto* outcome = std::get_if<Outcome>(&*event)) return conclude(std::move(*outcome));
    if (stopped_) continue;  // sampled before the cancel arrived
    OutputToken& token = std::get<OutputToken>(*event);
    stopped_ = on_token && !on_token(token);
    if (stopped_) cancel();
    if (!token.in_prompt) answer_.tokens.push_back(std::move(token));
  }
  return std::nullopt;
}

Answer Generation::conclude(Outcome outcome) {
  if (stopped_) outcome.finish = Finish::kStop;
  if (trace_) trace_->add(outcome.spans);
  if (outcome.finish == Finish::kFailed) throw Error(outcome.error);

  answer_.outcome = std::move(outcome);
  const std::vector<OutputToken>& tokens = answer_.tokens;
  if (!tokens.empty()) answer_.ttft_ms = milliseconds(tokens.front().time - answer_.submitted);
  if (tokens.size() > 1) {
    answer_.decode_tok_s = 1e3 * static_cast<double>(tokens.size() - 1) /
                           milliseconds(tokens.back().time - tokens.front().time);
  }
  return std::move(answer_);
}

}  // namespace pd

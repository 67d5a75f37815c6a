#include "engine/generation.h"

#include <algorithm>

#include "base/error.h"
#include "engine/trace_log.h"

namespace pd {

Generation::Generation(Scheduler& scheduler, Request request, TraceLog* trace)
    : scheduler_(scheduler),
      trace_(trace),
      eos_(request.eos),
      answer_{.submitted = Clock::now()},
      events_(scheduler.submit(std::move(request))) {}

Generation::~Generation() { scheduler_.cancel(events_); }

Answer Generation::wait(const TextOptions& options) {
  while (true) {
    if (std::optional answer = poll(options, std::chrono::milliseconds(50)))
      return std::move(*answer);
  }
}

std::optional<Answer> Generation::poll(const TextOptions& options,
                                       std::chrono::microseconds patience) {
  if (!filter_) {
    filter_.emplace(options.stops);
    if (options.tokenizer)
      detokenizer_.emplace(*options.tokenizer, options.continues_text, options.shown);
  }
  while (true) {
    if (options.interrupted && options.interrupted()) scheduler_.cancel(events_);
    std::optional<Event> event = events_->pop_within(std::exchange(patience, {}));
    if (!event) return std::nullopt;
    if (auto* outcome = std::get_if<Outcome>(&*event))
      return conclude(std::move(*outcome), options);
    take(std::get<OutputToken>(std::move(*event)), options);
  }
}

void Generation::take(OutputToken token, const TextOptions& options) {
  if (filter_->stopped()) return;  // sampled before the cancel arrived
  const Token id = answer_.tokens.emplace_back(std::move(token)).id;
  if (std::ranges::count(eos_, id) > 0) return;
  if (options.on_token) options.on_token(answer_.tokens.back());
  if (detokenizer_) show(filter_->push(detokenizer_->push(id)), options);
  if (filter_->stopped()) scheduler_.cancel(events_);
}

void Generation::show(const std::string& piece, const TextOptions& options) {
  answer_.text += piece;
  if (options.on_text && !piece.empty()) options.on_text(piece);
}

Answer Generation::conclude(Outcome outcome, const TextOptions& options) {
  if (detokenizer_ && !filter_->stopped()) show(filter_->push(detokenizer_->finish()), options);
  if (filter_->stopped()) {
    outcome.finish = Finish::kStop;
  } else {
    show(filter_->finish(), options);
  }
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

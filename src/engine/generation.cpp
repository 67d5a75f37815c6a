#include "engine/generation.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/stop_filter.h"

namespace pd {

Generation::Generation(Scheduler& scheduler, Request request)
    : scheduler_(scheduler),
      eos_(request.eos),
      submitted_(Clock::now()),
      events_(scheduler.submit(std::move(request))) {}

Generation::~Generation() { scheduler_.cancel(events_); }

Answer Generation::wait(const TextOptions& options) {
  Answer answer = {.submitted = submitted_};
  std::optional<Detokenizer> detokenizer;
  if (options.tokenizer) detokenizer.emplace(*options.tokenizer, options.continues_text);
  StopFilter filter(options.stops);
  const auto show = [&](const std::string& piece) {
    answer.text += piece;
    if (options.on_text && !piece.empty()) options.on_text(piece);
  };

  while (true) {
    if (options.interrupted && options.interrupted()) scheduler_.cancel(events_);
    std::optional<Event> event = events_->pop_within(std::chrono::milliseconds(50));
    if (!event) continue;
    if (auto* outcome = std::get_if<Outcome>(&*event)) {
      answer.outcome = std::move(*outcome);
      break;
    }
    if (filter.stopped()) continue;  // sampled before the cancel arrived
    const Token id = answer.tokens.emplace_back(std::get<OutputToken>(std::move(*event))).id;
    if (detokenizer && std::ranges::count(eos_, id) == 0) show(filter.push(detokenizer->push(id)));
    if (filter.stopped()) scheduler_.cancel(events_);
  }
  if (detokenizer && !filter.stopped()) show(filter.push(detokenizer->finish()));
  if (filter.stopped()) {
    answer.outcome.finish = Finish::kStop;
  } else {
    show(filter.finish());
  }
  if (answer.outcome.finish == Finish::kFailed) throw Error(answer.outcome.error);

  if (!answer.tokens.empty())
    answer.ttft_ms = milliseconds(answer.tokens.front().time - submitted_);
  if (answer.tokens.size() > 1) {
    answer.decode_tok_s = 1e3 * static_cast<double>(answer.tokens.size() - 1) /
                          milliseconds(answer.tokens.back().time - answer.tokens.front().time);
  }
  return answer;
}

}  // namespace pd

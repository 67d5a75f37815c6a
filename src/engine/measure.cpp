#include "engine/measure.h"

#include <algorithm>

#include "base/error.h"

namespace pd {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Seeded tokens. All prompts share their first `shared` tokens; the rest follow `variant`.
std::vector<Token> make_prompt(const ModelSpec& spec, int length, int shared, int variant) {
  std::vector<Token> prompt(length);
  for (int i = 0; i < length; ++i) {
    prompt[i] = static_cast<Token>(random_bits(i < shared ? 0 : variant + 1, i) % spec.vocab);
  }
  return prompt;
}

Timing time_batch(Engine& engine, std::vector<Request> requests) {
  std::vector<std::unique_ptr<Generation>> running;
  running.reserve(requests.size());
  for (Request& request : requests) running.push_back(engine.start(std::move(request)));
  std::vector<Answer> answers;
  Clock::time_point all_started;
  Clock::time_point all_done;
  for (const auto& generation : running) {
    const Answer& answer = answers.emplace_back(generation->wait());
    all_started = std::max(all_started, answer.tokens.front().time);
    all_done = std::max(all_done, answer.tokens.back().time);
  }
  double later = 0;
  Outcome outcome = answers.front().outcome;
  for (const Answer& answer : answers) {
    if (!answer.outcome.notes.empty()) outcome = answer.outcome;
    later += static_cast<double>(std::ranges::count_if(
        answer.tokens, [&](const OutputToken& token) { return token.time > all_started; }));
  }
  return {milliseconds(all_started - answers.front().submitted),
          later > 0 ? 1e3 * later / milliseconds(all_done - all_started) : 0, outcome};
}

}  // namespace

Timing measure(Engine& engine, const Workload& workload) {
  const ModelSpec& spec = engine.model().spec;
  const auto [length, outputs, batch, cached, sampling, repeat] = workload;
  check_prompt_length(length, engine.context());
  if (outputs > std::max(engine.context() - length, 1)) {
    fail("{} tokens in and {} out do not fit a context of {}; ask for fewer, or raise --context",
         length, outputs, engine.context());
  }
  if (cached > 0) {
    engine
        .start({.prompt = make_prompt(spec, cached, cached, 0), .max_tokens = 1, .keep_kv = true})
        ->wait();
  }

  std::vector<double> ttfts;
  std::vector<double> rates;
  Outcome outcome;
  for (int run = 0; run <= repeat; ++run) {
    std::vector<Request> requests(batch, {.max_tokens = outputs, .sampling = sampling});
    for (int i = 0; i < batch; ++i)
      requests[i].prompt = make_prompt(spec, length, cached, run * batch + i);
    Timing timing = time_batch(engine, std::move(requests));
    if (run == 0) continue;  // the warm-up
    ttfts.push_back(timing.ttft_ms);
    rates.push_back(timing.decode_tok_s);
    if (outcome.notes.empty()) outcome = std::move(timing.outcome);
  }
  return {median(ttfts), median(rates), outcome};
}

}  // namespace pd

// draft_steps MODEL DEVICE CONTEXT...: what a step that has 1, 4 or 8 tokens takes, in ms.
//
// Whole answers go through the scheduler, so a step's time includes its wait for the one before.
// A bias makes every token the same, so that `lookup` always has a draft.

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "engine/devices.h"
#include "engine/engine.h"

namespace pd {
namespace {

constexpr Token kSame = 100;
constexpr int kSteps = 48;
constexpr int kRounds = 3;

// The median time between two steps of an answer.
double step_ms(Scheduler& scheduler, int context, int tokens) {
  Request request = {.prompt = std::vector<Token>(context),
                     .max_tokens = kSteps * tokens,
                     .keep_kv = true,
                     .biases = {{kSame, 1e6}},
                     .times_answer = true};
  for (int i = 0; i < context; ++i) request.prompt[i] = static_cast<Token>(random_bits(1, i) % 256);
  const Answer answer = Generation(scheduler, std::move(request), nullptr).wait();
  const std::vector<Span>& spans = answer.outcome.spans;
  std::vector<double> times;
  for (std::size_t i = 1; i < spans.size(); ++i) {
    if (spans[i].tokens.begin > context && spans[i].tokens.size() == tokens)
      times.push_back(milliseconds(spans[i].time.end - spans[i - 1].time.end));
  }
  if (times.size() < kSteps / 2) fail("only {} steps had {} tokens", times.size(), tokens);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

nlohmann::json measure(const EngineOptions& options, const OpenModel& open,
                       std::span<char*> contexts, int tokens) {
  const Placement placement = place(options, *open.model).devices.front();
  std::vector<std::unique_ptr<Worker>> workers;
  workers.push_back(
      std::make_unique<Worker>(placement.name, [&] { return placement.load(open.model); }));
  planner::Planner planner(open.model->spec, {{placement.name, workers[0]->capacity()}}, {0});
  Scheduler scheduler(std::move(workers), std::move(planner), {}, [] {},
                      {.lookup = tokens > 1, .as_if_free = true, .longest = tokens - 1});
  nlohmann::json found;
  for (const char* context : contexts) {
    std::vector<double> rounds(kRounds);
    for (double& ms : rounds) ms = step_ms(scheduler, std::stoi(context), tokens);
    std::ranges::sort(rounds);
    found[context] = rounds[kRounds / 2];
  }
  return found;
}

}  // namespace
}  // namespace pd

int main(int argc, char** argv) try {
  if (argc < 4) pd::fail("usage: draft_steps MODEL DEVICE CONTEXT...");
  const pd::EngineOptions options = {
      .model = argv[1], .prefill = argv[2], .decode = argv[2], .draft = "off"};
  const pd::OpenModel open(options, false);
  nlohmann::json all;
  for (const int tokens : {1, 4, 8})
    all[std::to_string(tokens)] = pd::measure(options, open, {argv + 3, argv + argc}, tokens);
  std::cout << all << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

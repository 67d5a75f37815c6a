#include "planner/gain.h"

#include <fmt/format.h>

#include <algorithm>

namespace pd::planner {

Speed speed_alone(const Device& decoder, int cached, int prompt_tokens, int output_tokens) {
  Situation alone = {.devices = {decoder}, .prompt_tokens = prompt_tokens};
  alone.devices.front().held = cached;
  const int midway = prompt_tokens + output_tokens / 2;
  return {choose(alone).plan().first_token_ms,
          decoder.rates.answer.of({midway, midway + 1}, decoder.capacity)};
}

std::string name_gain(Speed split, Speed unsplit, int output_tokens) {
  const int later = split.token_ms > 0 && unsplit.token_ms > 0 ? output_tokens - 1 : 0;
  const double total_ms = split.first_token_ms + later * split.token_ms;
  const double unsplit_total_ms = unsplit.first_token_ms + later * unsplit.token_ms;
  if (kEstimateError * split.first_token_ms < unsplit.first_token_ms) {
    return total_ms < unsplit_total_ms ? "a gain" : "a gain on the first token, lost in decode";
  }
  if (kEstimateError * total_ms < unsplit_total_ms) return "a gain in decode only";
  return total_ms < kEstimateError * unsplit_total_ms &&
                 split.first_token_ms < kEstimateError * unsplit.first_token_ms
             ? "no clear gain"
             : "no gain";
}

bool seems_too_slow(Speed estimate, Speed seen, bool shared_threads) {
  if (seen.token_ms > 0 && estimate.token_ms > 1.3 * seen.token_ms) return true;
  // The same threads seldom read faster for being divided.
  return shared_threads && estimate.first_token_ms > kEstimateError * seen.first_token_ms;
}

std::string why_unused(const Situation& situation, int helper) {
  if (const std::string& obstacle = situation.devices[helper].obstacle; !obstacle.empty()) {
    return obstacle;
  }
  const Choice choice = choose(situation);
  const Plan* best = nullptr;
  const auto rank = [](const Plan& plan) {
    return std::pair(!plan.obstacle.empty(), plan.first_token_ms);
  };
  for (const Plan& plan : choice.options) {
    if (std::ranges::count(plan.readers, helper) == 0) continue;
    if (!best || rank(plan) < rank(*best)) best = &plan;
  }
  if (!best) return "too little of the prompt was left to read";
  if (!situation.named.empty()) return "--prefill names who reads";
  if (!best->obstacle.empty()) return best->obstacle;
  const double slower_ms = best->first_token_ms - choice.plan().first_token_ms;
  if (slower_ms < 0.05) return "no clear gain was expected";
  return fmt::format("about {:.{}f} ms slower", slower_ms, slower_ms < 10 ? 1 : 0);
}

}  // namespace pd::planner

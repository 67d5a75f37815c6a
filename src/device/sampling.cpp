#include "device/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace pd {
namespace {

// The lowest logit that passes top-k, top-p and min-p.
float lowest_kept(std::span<const float> logits, float best, const Sampling& rules) {
  const float by_min_p = best + rules.temperature * std::log(rules.min_p);
  const bool limited = rules.top_k > 0 && rules.top_k < std::ssize(logits);
  if (!limited && rules.top_p >= 1) return by_min_p;

  float lowest = -INFINITY;
  if (limited) {
    std::vector<float> top(rules.top_k);
    std::ranges::partial_sort_copy(logits, top, std::greater());
    lowest = top.back();
  }
  if (rules.top_p < 1) {
    const auto weight = [&](float logit) { return std::exp((logit - best) / rules.temperature); };
    // Tokens lighter than this cannot reach 1 - top_p together, so they need no sorting.
    const float negligible = (1 - rules.top_p) / static_cast<float>(logits.size());
    double total = 0;
    std::vector<float> heavy;
    for (const float logit : logits) {
      if (logit < lowest) continue;
      const float w = weight(logit);
      total += w;
      if (w >= negligible) heavy.push_back(logit);
    }
    std::ranges::sort(heavy, std::greater());
    double mass = 0;
    for (const float logit : heavy) {
      lowest = logit;
      mass += weight(logit);
      if (mass >= rules.top_p * total) break;
    }
  }
  return std::max(lowest, by_min_p);
}

bool all_finite(std::span<const float> logits) {
  return std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
}

}  // namespace

bool LogitEdits::valid_for(int vocab) const {
  Token previous = -1;
  for (const auto [id, amount] : biases) {
    if (id <= previous || id >= vocab || !std::isfinite(amount)) return false;
    previous = id;
  }
  if (allowed.empty()) return true;
  if (std::ssize(allowed) != ceil_div(vocab, 32)) return false;
  const auto word = std::ranges::find_if(allowed, [](std::uint32_t bits) { return bits != 0; });
  return word != allowed.end() && 32 * (word - allowed.begin()) + std::countr_zero(*word) < vocab;
}

void check_sampling(const Sampling& sampling) {
  const auto require = [](std::string_view name, float value, float low, float high) {
    if (!(value >= low && value <= high)) {
      fail<UsageError>("{} is {}; give a value from {} to {}", name, value, low, high);
    }
  };
  require("the repeat penalty", sampling.repeat_penalty, 1e-3F, 1e3F);
  require("the temperature", sampling.temperature, 0, 1e3F);
  require("top-p", sampling.top_p, 0, 1);
  require("min-p", sampling.min_p, 0, 1);
  if (sampling.top_k < 0) fail<UsageError>("top-k is {}; give 0 or more", sampling.top_k);
}

Token sample(std::span<const float> logits, const Sampling& sampling, int position,
             std::span<const Token> seen, const LogitEdits& edits) {
  if (!all_finite(logits)) return kNoToken;
  std::vector<float> adjusted;
  if (sampling.repeat_penalty != 1 || !edits.empty()) {
    adjusted.assign(logits.begin(), logits.end());
    for (const Token token : seen)
      adjusted[token] = penalised(logits[token], sampling.repeat_penalty);
    for (const auto [token, amount] : edits.biases) adjusted[token] += amount;
    for (Token token = 0; token < std::ssize(logits); ++token) {
      if (!edits.allows(token)) adjusted[token] = -INFINITY;
    }
    logits = adjusted;
  }

  Token choice = 0;
  float best = -INFINITY;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > best) {
      best = logits[token];
      choice = token;
    }
  }
  if (!std::isfinite(best)) return kNoToken;
  if (sampling.temperature == 0) return choice;

  // The noise spans less than 20, so a token further behind than that cannot win.
  const float lowest =
      std::max(lowest_kept(logits, best, sampling), best - 20 * sampling.temperature);
  const std::uint64_t key = draw_key(sampling.seed, position);
  float best_score = -INFINITY;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < lowest) continue;
    const float noise = -std::log(-std::log(random_unit(key, token)));
    const float score = (logits[token] - best) / sampling.temperature + noise;
    if (score > best_score) {
      best_score = score;
      choice = token;
    }
  }
  return choice;
}

std::vector<float> log_softmax(std::span<const float> logits) {
  const float best = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  const auto log_total = static_cast<float>(std::log(total));
  std::vector<float> result(logits.begin(), logits.end());
  for (float& value : result) value = value - best - log_total;
  return result;
}

std::vector<TokenLogprob> top_logprobs(std::span<const float> logits, int count) {
  const std::vector<float> logprobs = log_softmax(logits);
  std::vector<Token> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto last = ids.begin() + std::min<std::ptrdiff_t>(count, std::ssize(ids));
  std::partial_sort(ids.begin(), last, ids.end(), [&](Token a, Token b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  std::vector<TokenLogprob> top;
  for (auto id = ids.begin(); id != last; ++id) top.push_back({*id, logprobs[*id]});
  return top;
}

}  // namespace pd

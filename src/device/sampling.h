#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/random.h"
#include "base/types.h"

namespace pd {

// How a token is chosen from logits. The rules apply in the order of the fields, as in
// transformers; a filter keeps every token that ties with the last one it keeps.
struct Sampling {
  float repeat_penalty = 1;  // shrinks the logit of each token that is already in the sequence
  float temperature = 0;     // 0 takes the likeliest token, the lowest id among equals
  int top_k = 0;             // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  std::uint64_t seed = 0;
};

struct LogitBias {
  Token id = 0;
  float amount = 0;
};

// What changes from token to token: a request's biases, presence and frequency penalties and
// grammar all come down to this. It applies after the repeat penalty.
struct LogitEdits {
  std::vector<LogitBias> biases;  // finite, and by rising id
  // Bit t % 32 of word t / 32 is set if token t may be chosen, as one at least must. Empty for all.
  std::vector<std::uint32_t> allowed;

  bool empty() const { return biases.empty() && allowed.empty(); }
  bool allows(Token token) const {
    return allowed.empty() || (allowed[token / 32] >> token % 32 & 1);
  }
  bool valid_for(int vocab) const;
};

// Throws UsageError for a value out of range.
void check_sampling(const Sampling& sampling);

// The draw is the token with the largest logit / temperature - log(-log(u)), where u is
// random_unit(draw_key(seed, position), token). It thus depends on nothing but the seed, the
// position and the logits: not on the device, the batch or the order of the sum.
constexpr std::uint64_t draw_key(std::uint64_t seed, int position) {
  return random_bits(random_bits(seed, 0), position);
}

constexpr float penalised(float logit, float penalty) {
  return logit > 0 ? logit / penalty : logit * penalty;
}

// What sampling gives when a logit is NaN or infinite, even that of a token that is not allowed.
inline constexpr Token kNoToken = -1;

// Chooses the token for `position`. `seen` is the sequence so far; only the penalty reads it.
Token sample(std::span<const float> logits, const Sampling& sampling, int position,
             std::span<const Token> seen, const LogitEdits& edits = {});

struct TokenLogprob {
  Token id = 0;
  float logprob = 0;
};

std::vector<float> log_softmax(std::span<const float> logits);

// The `count` likeliest tokens, best first.
std::vector<TokenLogprob> top_logprobs(std::span<const float> logits, int count);

}  // namespace pd

#pragma once

#include <climits>
#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "base/system.h"
#include "device/sampling.h"

namespace pd {

struct Request {
  std::vector<Token> prompt;
  int max_tokens = INT_MAX;  // the context ends an answer too
  Sampling sampling;
  std::vector<Token> eos;  // each ends the answer, as its last token
  int logprobs = 0;        // how many of the likeliest tokens to report with each
  bool keep_kv = false;    // afterwards, as a prefix for later requests
};

struct OutputToken {
  Token id = 0;
  std::vector<TokenLogprob> top;
  Clock::time_point time;
};

// Who computed the KV of some of the prompt's positions: a device, or "cache".
struct PlanPart {
  std::string device;
  Range tokens;

  bool operator==(const PlanPart&) const = default;
};

enum class Finish { kStop, kLength, kCancelled, kFailed };

struct Outcome {
  Finish finish = Finish::kFailed;
  std::string error;               // with kFailed
  std::vector<PlanPart> plan;      // what really ran, after any fallback
  std::vector<std::string> notes;  // one line for each fallback
  double prefill_ms = 0;           // until the prefill device had read its part of the prompt
  double handoff_ms = 0;           // from then until the decode device held the last of its KV
  std::size_t kv_bytes = 0;        // that crossed between runners, either way
};

// A request's tokens in order, then exactly one outcome.
using Event = std::variant<OutputToken, Outcome>;

}  // namespace pd

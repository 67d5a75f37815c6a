#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/system.h"
#include "device/runner.h"
#include "scheduler/timeline.h"

namespace pd {

// Says which tokens an answer may go on with. Its functions may throw Error, which fails the
// request. Once the request is submitted, only the scheduler calls it, from one thread at a time.
class TokenGuide {
 public:
  virtual ~TokenGuide() = default;
  virtual std::vector<std::uint32_t> allowed() = 0;  // as LogitEdits::allowed
  virtual void accept(Token token) = 0;
  virtual std::shared_ptr<TokenGuide> clone() const = 0;
  // Tokens that spell the text that must come next, if any must. The answer may spell it otherwise.
  virtual std::vector<Token> forced() { return {}; }
};

// A prefill worker that has already begun on the prompt, so that it is the one to use.
struct Handover {
  std::string device;  // "" for one that the engine does not know
  Ticket ticket;
};

struct Request {
  std::vector<Token> prompt;
  int max_tokens = INT_MAX;  // the context ends an answer too
  Sampling sampling;
  std::vector<Token> eos;  // each ends the answer, as its last token
  int logprobs = 0;        // how many of the likeliest tokens to report with each
  bool keep_kv = false;    // afterwards, as a prefix for later requests
  std::string cache_salt;  // only requests with the same salt share KV
  // Where later prompts are likely to part from this one, the likeliest first. See checkpoints.h.
  std::vector<int> checkpoint_hints;
  // Requests with the same group, such as the choices of one answer, are given places as one.
  // 0 is a group of its own.
  std::uint64_t group = 0;
  bool scores_prompt = false;  // the prompt's tokens after the first are reported too, as if drawn
  // Gets the logits of each token that is reported, in order, on the scheduler's thread.
  std::function<void(std::span<const float>)> on_logits;
  // Gets how much of the prompt has been read so far, on the scheduler's thread.
  std::function<void(int tokens)> on_prefill;

  std::vector<LogitBias> biases;
  // Taken from the logit of each token of the answer so far: once, and for each time it came.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::shared_ptr<TokenGuide> guide;

  std::optional<Handover> handover;
  // Gets the prompt's KV from `tee_from` on, cached or not, on the runners' threads. It may also
  // get earlier positions, or some twice.
  KvSink tee;
  int tee_from = 0;
  Positions tee_stops;    // as in Item: past tee_from, and with the end of the prompt
  bool by_layer = false;  // all of the prompt goes through one layer before any through the next

  bool times_answer = false;  // Outcome::spans covers the answer's steps too
};

struct OutputToken {
  Token id = 0;
  std::vector<TokenLogprob> top;
  Clock::time_point time;
  float logprob = 0;  // its own, if the request asks for any
  bool in_prompt = false;
};

inline constexpr const char* kCache = "cache";

// Who computed the KV of some of the prompt's positions: a device, or kCache.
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
  double predicted_ms = 0;         // for the first token; 0 unless the devices had been measured
  std::vector<Span> spans;
  int drafted = 0;   // guesses that were checked,
  int accepted = 0;  // and those of them that were kept

  int cached_tokens() const {
    return !plan.empty() && plan.front().device == kCache ? plan.front().tokens.end : 0;
  }
};

// A request's tokens in order, then exactly one outcome.
using Event = std::variant<OutputToken, Outcome>;

}  // namespace pd

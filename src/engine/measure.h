#pragma once

#include "engine/engine.h"

namespace pd {

struct Workload {
  int prompt_tokens = 1;
  int output_tokens = 1;
  int batch = 1;
  int cached = 0;  // how much of each prompt the engine already holds
  Sampling sampling;
  int repeat = 3;
};

struct Timing {
  double ttft_ms = 0;       // until every sequence has its first token
  double decode_tok_s = 0;  // the tokens that came after that, over the time they took
  Outcome outcome;          // of one request: one that fell back, if any did
};

// Runs seeded prompts once to warm up, then `repeat` times, and gives the medians. A time ends when
// the token is on the host, so a lazy device cannot look fast. Throws Error.
Timing measure(Engine& engine, const Workload& workload);

}  // namespace pd

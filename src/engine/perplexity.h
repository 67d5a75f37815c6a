#pragma once

#include <functional>
#include <string_view>

#include "engine/engine.h"

namespace pd {

struct Perplexity {
  double value = 0;
  int tokens = 0;  // those scored
};

using PerplexityProgress = std::function<void(int done, int windows, const Perplexity& so_far)>;

// By llama.cpp's rules, so that the figures compare: the text is cut into separate full windows of
// options.context tokens, a BOS replaces each window's first token if the model uses one, and the
// tokens after the middle one are scored. The prefill device reads the first half. Throws Error.
Perplexity measure_perplexity(OpenModel& open, const EngineOptions& options, std::string_view text,
                              const PerplexityProgress& progress);

}  // namespace pd

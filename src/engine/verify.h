#pragma once

#include <span>
#include <string>

#include "device/compare.h"
#include "engine/engine.h"

namespace pd {

struct Verdict {
  // Well above 16-bit rounding, and well below what a fault such as a missing RoPE does.
  static constexpr double kKvTolerance = 0.05;
  static constexpr double kLogprobTolerance = 0.25;

  std::string prefill;
  std::string decode;
  int prompt_tokens = 0;
  Disagreement disagreement;

  bool passed() const {
    return disagreement.worst_kv() <= kKvTolerance && disagreement.logprob <= kLogprobTolerance;
  }
};

// Runs the prompt through the devices that `options` choose, and through `reference`.
Verdict verify(const OpenModel& open, const EngineOptions& options, std::span<const Token> prompt);

}  // namespace pd

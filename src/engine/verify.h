#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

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

// Holds devices to `reference` on one prompt.
class Verifier {
 public:
  // Without a prompt, a stock one of about 80 tokens. Throws Error.
  Verifier(OpenModel& open, const EngineOptions& options,
           std::optional<std::vector<Token>> prompt = {});

  // Runs the prompt through the devices that `options` choose. Throws Error if one fails.
  Verdict check(const EngineOptions& options) const;

 private:
  std::shared_ptr<const Model> model_;
  std::vector<Token> prompt_;
  Trace expected_;
};

}  // namespace pd

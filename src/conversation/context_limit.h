#pragma once

#include <cstddef>
#include <optional>

#include "engine/engine.h"

namespace pd {

// The most tokens that a prompt may have, and what its user can do about that.
class ContextLimit {
 public:
  // `held` is what the decode device has memory for, once that is known.
  ContextLimit(const ModelSpec& spec, const EngineOptions& options, std::optional<int> held = {});

  int tokens() const { return tokens_; }
  // A prompt's tokens are counted up to here, so that a refusal can give their number.
  std::size_t worth_counting() const { return static_cast<std::size_t>(tokens_) + (1 << 17); }

  // Throws as check_prompt_length does. No length means more than worth_counting().
  void check(std::optional<std::size_t> length) const;

 private:
  int model_tokens_;
  int wanted_tokens_;
  int tokens_;
};

}  // namespace pd

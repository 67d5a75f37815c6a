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
  // How far to count the tokens of a text of this size. All of a modest one's are counted, so that
  // a refusal can give their number.
  std::size_t worth_counting(std::size_t bytes) const {
    return bytes <= 1 << 20 ? SIZE_MAX : tokens_;
  }

  // Throws as check_prompt_length does. No length means more than tokens().
  void check(std::optional<std::size_t> length) const;

 private:
  int model_tokens_;
  int wanted_tokens_;
  int tokens_;
};

}  // namespace pd

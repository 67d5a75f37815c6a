#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/description.h"

namespace pd::bpe {

// `text` with each `from`, which is not empty, replaced.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Rewrites text before it is cut into words.
class Normalizer {
 public:
  // Throws Error for steps that could lengthen a text without bound.
  explicit Normalizer(std::vector<TokenizerDescription::NormalizerStep> steps);

  std::string apply(std::string_view text) const;

 private:
  std::vector<TokenizerDescription::NormalizerStep> steps_;
};

}  // namespace pd::bpe

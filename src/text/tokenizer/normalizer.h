#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer/description.h"

namespace pd::bpe {

// `text` with each `from`, which is not empty, replaced.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Rewrites text before it is cut into words.
class Normalizer {
 public:
  // Throws Error for steps that could lengthen a text without bound.
  explicit Normalizer(std::vector<TokenizerDescription::NormalizerStep> steps);

  // What a step writes has the origin of what it replaces.
  MarkedText apply(MarkedText text) const;
  std::string apply(std::string text) const {
    return apply({std::move(text), Origin::kTemplate}).text();
  }

 private:
  std::vector<TokenizerDescription::NormalizerStep> steps_;
};

}  // namespace pd::bpe

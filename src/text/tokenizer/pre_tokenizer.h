#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/description.h"
#include "text/tokenizer/regex.h"

namespace pd::bpe {

inline constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Cuts text into words, spelled as the vocabulary spells them. No merge crosses a cut.
class PreTokenizer {
 public:
  using Visit = std::function<void(std::string_view)>;

  // Throws Error for an unsupported pattern or order of steps.
  explicit PreTokenizer(const std::vector<TokenizerDescription::PreTokenizerStep>& steps);

  // Visits the words of `text`, which is valid UTF-8 and not empty. `opens_text` says that no
  // added token came before it.
  void split(std::string_view text, bool opens_text, const Visit& visit) const;

 private:
  struct Stage {
    TokenizerDescription::PreTokenizerStep step;
    std::optional<Regex> regex;
  };

  // Runs the stages from `index` on.
  void run(std::size_t index, std::string_view text, bool opens_text, const Visit& visit) const;

  std::vector<Stage> stages_;
};

}  // namespace pd::bpe

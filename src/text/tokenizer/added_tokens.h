#pragma once

#include <bitset>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer/description.h"
#include "text/tokenizer/regex.h"

namespace pd::bpe {

// Finds added tokens in text: the leftmost first, and there the longest.
class AddedTokenFinder {
 public:
  using AddedToken = TokenizerDescription::AddedToken;

  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  // Walks valid UTF-8 text. Appends each added token to `ids`, and calls visit(stretch, is_first)
  // for each stretch of other text, where `is_first` says that it starts the text. `spellers` are
  // as in EncodeRules.
  void split(const MarkedText& marked, std::span<const Origin> spellers, std::vector<Token>& ids,
             const std::function<void(std::string_view, bool)>& visit) const;

 private:
  const AddedToken* longest_at(const MarkedText& marked, std::size_t start,
                               std::span<const Origin> spellers) const;
  bool touches_word(std::string_view text, std::size_t begin, std::size_t end) const;

  std::vector<AddedToken> tokens_;  // sorted by content
  std::bitset<256> first_bytes_;
  Regex word_character_;
};

}  // namespace pd::bpe

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer/description.h"
#include "text/tokenizer/vocabulary.h"

namespace pd::bpe {

// Turns a word into tokens by merging neighbours, best pair first, in O(n log n).
class Merger {
 public:
  // Throws Error if the description's merges or unknown token are not in the vocabulary.
  Merger(Vocabulary vocabulary, const TokenizerDescription& description);

  const Vocabulary& vocabulary() const { return vocabulary_; }

  // Appends the tokens of `word`, which is valid UTF-8 and shorter than 2 GiB, and returns how
  // many of its characters were dropped. A vocabulary may hold control tokens too, so it uses only
  // the tokens that `spellers` lets anyone spell.
  std::size_t encode(std::string_view word, std::span<const Origin> spellers,
                     std::vector<Token>& tokens) const;

 private:
  static constexpr int kNone = -1;

  struct Merge {
    Token left = 0;
    Token right = 0;
    Token result = 0;
    int rank = kNone;
  };

  // The slot that holds the pair's merge, or else the free one where it would go.
  std::size_t slot_of(Token left, Token right) const;
  Merge merge_of(Token left, Token right) const;  // Its rank is kNone if there is none.
  Token require(std::string_view spelling, std::string_view user) const;
  std::optional<Token> find(std::string_view spelling, std::span<const Origin> spellers) const;
  std::size_t append_characters(std::string_view word, std::span<const Origin> spellers,
                                std::vector<Token>& tokens) const;
  // Merges the tokens from `begin` on, in place.
  void merge(std::vector<Token>& tokens, std::size_t begin, std::span<const Origin> spellers) const;

  Vocabulary vocabulary_;
  std::vector<Merge> merges_;  // a flat hash table
  std::vector<int> ranks_;     // by id, if scores decide and not `merges_`
  std::array<std::optional<Token>, 256> byte_tokens_;
  std::optional<Token> unknown_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace pd::bpe

#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/description.h"

namespace pd {

// A tokenizer as GGUF files give one: its tokens, and names that stand for all of its steps.
struct TokenList {
  enum class Kind { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

  std::string_view name;  // of the language model
  // "llama" for SentencePiece, "gemma4" for its pieces with merges, "gpt2" for byte-level BPE
  std::string_view model;
  std::string_view pre;  // how "gpt2" splits a text into words
  std::vector<std::string_view> tokens;
  std::vector<Kind> kinds;               // of each token; empty if all are normal
  std::vector<float> scores;             // of each token, for "llama"; empty if all are equal
  std::vector<std::string_view> merges;  // "left right", best first, for the others
  std::optional<Token> bos, eos, unknown;
  // Where these are absent, `model` and `pre` decide.
  std::optional<bool> add_bos, add_eos, add_space_prefix, nfc;
};

// Whether a text opens with BOS.
bool adds_bos(const TokenList& list);

// Throws Error for a `model` or a `pre` that is not supported, or for lists that disagree.
TokenizerDescription describe(const TokenList& list);

}  // namespace pd

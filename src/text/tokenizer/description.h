#pragma once

#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/types.h"

namespace pd {

// A tokenizer as plain data, whichever file it came from. Every string is valid UTF-8.
// Text passes through the added tokens, the normalizers, the pre-tokenizers and then the merges.
struct TokenizerDescription {
  // Ids are below this, so that a damaged one cannot ask for gigabytes.
  static constexpr Token kMaxTokens = 1 << 21;

  // Found in the text as it stands, and never split or merged.
  struct AddedToken {
    Token id = 0;
    std::string content;
    bool special = false;      // prints nothing
    bool normalized = false;   // looked for after the normalizers, in its own normalized form
    bool single_word = false;  // not next to a letter, a digit or an underscore
    bool lstrip = false;       // swallows the white space before it
    bool rstrip = false;       // and after it
  };

  struct Nfc {};
  struct Prepend {
    std::string prefix;
  };
  struct Replace {
    std::string from;
    std::string to;
  };
  using NormalizerStep = std::variant<Nfc, Prepend, Replace>;

  // Cuts before and after each match of a pattern in Oniguruma's syntax.
  struct Split {
    // The neighbours that stay together all the same. A gap is the text between two matches.
    enum class Join { kNone, kGapAndMatch, kMatchAndGap, kMatches };
    std::string pattern;
    bool keep_matches = true;
    bool keep_gaps = true;
    Join join = Join::kNone;
  };
  // Sets apart each digit, or each run of digits.
  struct Digits {
    bool individual = true;
  };
  // Writes each space as `mark`, and sees that the text starts with one.
  struct Metaspace {
    enum class Scheme { kAlways, kFirst, kNever };  // kFirst: not again after an added token
    std::string mark = "▁";
    Scheme prepend = Scheme::kAlways;
    bool split = false;  // before each mark
  };
  // Spells each byte as a character of GPT-2's alphabet. It must be the last step.
  struct ByteLevel {
    bool add_prefix_space = false;
    bool gpt2_split = false;  // cuts with GPT-2's pattern first
  };
  using PreTokenizerStep = std::variant<Split, Digits, Metaspace, ByteLevel>;

  // How tokens turn back into text.
  struct Decoding {
    // What is dropped from the first token of a text: nothing, one leading space, or every mark.
    enum class Opening { kKeep, kDropSpace, kDropMarks };
    bool byte_level = false;     // tokens are spelled in GPT-2's alphabet
    bool byte_fallback = false;  // <0x41> is that byte
    bool spaced = false;         // a space goes between tokens
    std::string mark;            // stands for a space, unless empty
    Opening opening = Opening::kKeep;
  };

  std::vector<std::string> vocabulary;                      // by id; "" where there is none
  std::vector<std::pair<std::string, std::string>> merges;  // best first
  // In place of `merges`, one for each id: any pair that spells a token merges, highest first.
  std::vector<float> scores;
  bool ignore_merges = false;          // a word that is a token stays whole
  bool byte_fallback = false;          // an unknown character becomes <0xNN>s
  std::optional<std::string> unknown;  // else this token, else nothing
  bool fuse_unknown = false;           // one for a whole run

  std::vector<AddedToken> added_tokens;
  std::vector<NormalizerStep> normalizers;
  std::vector<PreTokenizerStep> pre_tokenizers;
  std::vector<Token> prefix;  // such as BOS
  std::vector<Token> suffix;
  std::optional<Token> eos;
  Decoding decoding;
};

}  // namespace pd

#pragma once

#include <string_view>
#include <utility>
#include <vector>

// ECMAScript's regular expressions, which JSON Schema uses, as trees.
namespace pd::grammar {

// Validators differ: in Python's and Rust's, \d and \w go beyond ASCII.
enum class Reading {
  kNarrow,  // what they all match
  kWide,    // what any of them matches
};

using CharacterSet = std::vector<std::pair<char32_t, char32_t>>;  // sorted ranges that do not touch

struct Expression {
  enum class Kind { kSet, kSequence, kChoice, kRepeat, kStart, kEnd, kAhead, kNotAhead };

  Kind kind = Kind::kSequence;
  std::vector<Expression> parts;
  CharacterSet set;
  int least = 0, most = 0;  // of a repeat; -1 is without end
};

// Throws UsageError for bad syntax, back-references, word boundaries, flags and look-behinds.
Expression parse_regex(std::string_view pattern, Reading reading);

}  // namespace pd::grammar

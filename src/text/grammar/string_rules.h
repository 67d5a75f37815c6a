#pragma once

#include <map>
#include <utility>

#include "text/grammar/regex.h"
#include "text/grammar/rules.h"

namespace pd::grammar {

// Turns languages into rules. Strings that take the same characters share the rules for them.
class Strings {
 public:
  enum class Escapes { kJson, kNone };

  explicit Strings(Builder& build) : build_(build) {}

  // A string of the language, without quotes. A limit on its characters takes the rule's counter.
  int of(const Language& language, int most, Escapes escapes, int next);

 private:
  void add_moves(int from, const CharacterSet& set, Escapes escapes, int to);

  Builder& build_;
  std::map<std::pair<CharacterSet, Escapes>, int> long_characters_;  // those of several bytes
};

}  // namespace pd::grammar

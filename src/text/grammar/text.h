#pragma once

#include <map>
#include <string>
#include <string_view>

#include "text/grammar/rules.h"

// Rules for what is not JSON: markup and free text. Each gives the node
// that it starts at, as Builder's methods do.
namespace pd::grammar {

// What a Pattern matches, with the usual white space. `name` fills its name slots.
int markup(Builder& build, std::string_view pattern, int next, std::string_view name = {});

struct FreeText {
  std::map<std::string, int> exits;   // after one of these, it goes on at that node
  std::vector<std::string> openings;  // white space aside, it opens with none of these
  bool may_end = true;
};
int free_text(Builder& build, const FreeText& text);

}  // namespace pd::grammar

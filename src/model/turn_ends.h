#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/types.h"

namespace pd {

// A vocabulary's markers, such as <|end|>, by their spelling.
using Markers = std::map<std::string, Token, std::less<>>;

// Those that close the assistant's turn in a family whose EOS is another token.
std::vector<Token> turn_ends(const Markers& markers);

// Those that close only the reasoning, so that the answer comes after them.
std::vector<Token> reasoning_ends(const Markers& markers);

}  // namespace pd

#pragma once

#include <string_view>

#include "text/grammar/language.h"
#include "text/grammar/regex_syntax.h"

namespace pd::grammar {

// The strings in which the pattern finds a match. It may look ahead only straight after an opening
// ^. Throws UsageError, with a cause such as "it looks behind".
Language matching(std::string_view pattern, Reading reading = Reading::kNarrow);

// The strings in which `word` occurs.
Language containing(std::string_view word);

// The strings of a schema's `format`, or null for one that only describes.
const Language* find_format(std::string_view name);

}  // namespace pd::grammar

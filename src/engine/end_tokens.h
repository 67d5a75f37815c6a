#pragma once

#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace pd {

// What ends an answer: the ids that the model's settings list, the tokenizer's EOS, and the marker
// that closes a turn, which a converted folder seldom lists. Each comes once, by rising id.
std::vector<Token> end_tokens(const std::vector<Token>& listed, const Tokenizer& tokenizer);

}  // namespace pd

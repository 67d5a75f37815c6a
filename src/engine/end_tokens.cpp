#include "engine/end_tokens.h"

#include <set>

#include "model/turn_ends.h"

namespace pd {

std::vector<Token> end_tokens(const std::vector<Token>& listed, const Tokenizer& tokenizer) {
  Markers markers;
  for (const Token token : tokenizer.added_tokens()) {
    markers.emplace(tokenizer.token_bytes(token, true), token);
  }
  std::set<Token> ends(listed.begin(), listed.end());
  if (const std::optional<Token> eos = tokenizer.eos()) ends.insert(*eos);
  for (const Token token : turn_ends(markers)) ends.insert(token);
  for (const Token token : reasoning_ends(markers)) ends.erase(token);
  return {ends.begin(), ends.end()};
}

}  // namespace pd

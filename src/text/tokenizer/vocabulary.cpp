#include "text/tokenizer/vocabulary.h"

#include <bit>
#include <functional>

namespace pd::bpe {

Vocabulary::Vocabulary(std::vector<std::string> spellings)
    : spellings_(std::move(spellings)), slots_(std::bit_ceil(3 * spellings_.size()), kFree) {
  for (Token token = 0; token < size(); ++token) {
    if (!spellings_[token].empty()) slots_[slot_of(spellings_[token])] = token;
  }
}

std::string_view Vocabulary::spelling(Token token) const {
  if (token < 0 || token >= size()) return {};
  return spellings_[token];
}

std::optional<Token> Vocabulary::find(std::string_view spelling) const {
  const Token token = slots_[slot_of(spelling)];
  if (token == kFree) return std::nullopt;
  return token;
}

std::size_t Vocabulary::slot_of(std::string_view spelling) const {
  const std::size_t mask = slots_.size() - 1;
  std::size_t slot = std::hash<std::string_view>()(spelling) & mask;
  while (slots_[slot] != kFree && spellings_[slots_[slot]] != spelling) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace pd::bpe

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"

namespace pd::bpe {

// Tokens' spellings, by id and the other way round. The index is one flat table, since allocating
// a node for each token would take longer than reading the file.
class Vocabulary {
 public:
  explicit Vocabulary(std::vector<std::string> spellings);  // "" is an unused id.

  int size() const { return static_cast<int>(spellings_.size()); }
  std::string_view spelling(Token token) const;  // "" for any unused id
  std::optional<Token> find(std::string_view spelling) const;

 private:
  static constexpr Token kFree = -1;

  // The slot that holds `spelling`, or else the free one where it would go.
  std::size_t slot_of(std::string_view spelling) const;

  std::vector<std::string> spellings_;
  std::vector<Token> slots_;
};

}  // namespace pd::bpe

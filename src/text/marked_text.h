#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/types.h"

namespace pd {

// Who wrote a byte of a prompt, from the most trusted to the least. It decides which control tokens
// the byte may be part of.
enum class Origin : char {
  kTemplate,   // any
  kAssistant,  // the markers of reasoning and tool calls
  kInput,      // none: a system, user or tool message, a tool's description, and so on
};

// `spellers` gives, by id, the least trusted origin that may spell a token.
inline bool may_spell(std::span<const Origin> spellers, Origin origin, Token token) {
  return token >= std::ssize(spellers) || origin <= spellers[token];
}

// Text, and the origin of each of its bytes. A `piece` is a view into text(), or is empty.
class MarkedText {
 public:
  MarkedText() = default;
  MarkedText(std::string text, Origin origin) : text_(std::move(text)) {
    if (origin != Origin::kTemplate) origins_.assign(text_.size(), origin);
  }

  const std::string& text() const { return text_; }
  std::size_t size() const { return text_.size(); }

  // That of the least trusted byte.
  Origin origin() const { return origin_of(text_); }
  Origin origin_of(std::string_view piece) const {
    if (origins_.empty() || piece.empty()) return Origin::kTemplate;
    const auto first = origins_.begin() + (piece.data() - text_.data());
    return *std::max_element(first, first + std::ssize(piece));
  }

  MarkedText part(std::string_view piece) const {
    MarkedText result;
    result.append(*this, piece);
    return result;
  }

  void append(const MarkedText& other) { append(other, other.text_); }
  void append(const MarkedText& other, std::string_view piece) {
    if (piece.empty()) return;
    if (!other.origins_.empty()) {
      const auto first = other.origins_.begin() + (piece.data() - other.text_.data());
      origins_.resize(text_.size());
      origins_.insert(origins_.end(), first, first + std::ssize(piece));
    }
    text_ += piece;
    if (!origins_.empty()) origins_.resize(text_.size());
  }

 private:
  std::string text_;
  std::vector<Origin> origins_;  // one for each byte, or none if all are the template's
};

}  // namespace pd

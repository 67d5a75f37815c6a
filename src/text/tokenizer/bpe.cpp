#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>
#include <utility>

#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/refusals.h"
#include "text/tokenizer/unicode.h"

namespace pd::bpe {
namespace {

// 0 for the highest score. Equal scores get one rank, so that the leftmost pair merges first.
std::vector<int> ranks_of(const std::vector<float>& scores) {
  std::vector<std::pair<float, int>> order(scores.size());
  for (int id = 0; id < scores.size(); ++id) order[id] = {-scores[id], id};
  std::ranges::sort(order);
  std::vector<int> ranks(scores.size());
  for (std::size_t at = 1; at < order.size(); ++at) {
    const auto [previous_score, previous] = order[at - 1];
    ranks[order[at].second] = ranks[previous] + (order[at].first != previous_score ? 1 : 0);
  }
  return ranks;
}

}  // namespace

Merger::Merger(Vocabulary vocabulary, const TokenizerDescription& description)
    : vocabulary_(std::move(vocabulary)),
      merges_(std::bit_ceil(description.merges.size() * 3 / 2 + 1)),
      ranks_(ranks_of(description.scores)),
      fuse_unknown_(description.fuse_unknown),
      ignore_merges_(description.ignore_merges) {
  if (!ranks_.empty() && ranks_.size() != vocabulary_.size()) {
    malformed("the tokens do not each have a score");
  }
  int rank = 0;
  std::string joined;
  for (const auto& [first, second] : description.merges) {
    const Token left = require(first, "a merge");
    const Token right = require(second, "a merge");
    const Token result = require(joined.assign(first).append(second), "a merge");
    merges_[slot_of(left, right)] = {left, right, result, rank++};
  }
  if (description.unknown) unknown_ = require(*description.unknown, "unk_token");
  if (description.byte_fallback) {
    for (int byte = 0; byte < 256; ++byte)
      byte_tokens_[byte] = vocabulary_.find(to_byte_token(byte));
  }
}

std::size_t Merger::encode(std::string_view word, std::span<const Origin> spellers,
                           std::vector<Token>& tokens) const {
  if (const auto whole = ignore_merges_ ? find(word, spellers) : std::nullopt) {
    tokens.push_back(*whole);
    return 0;
  }
  const std::size_t begin = tokens.size();
  const std::size_t dropped = append_characters(word, spellers, tokens);
  if (tokens.size() > begin + 1) merge(tokens, begin, spellers);
  return dropped;
}

std::optional<Token> Merger::find(std::string_view spelling,
                                  std::span<const Origin> spellers) const {
  const std::optional<Token> token = vocabulary_.find(spelling);
  return token && may_spell(spellers, Origin::kInput, *token) ? token : std::nullopt;
}

std::size_t Merger::slot_of(Token left, Token right) const {
  const std::uint64_t pair = static_cast<std::uint64_t>(left) << 21 | right;
  const std::size_t mask = merges_.size() - 1;
  for (std::size_t slot = pair * 0x9E3779B97F4A7C15 >> 36;; ++slot) {
    const Merge& found = merges_[slot & mask];
    if (found.rank == kNone || (found.left == left && found.right == right)) return slot & mask;
  }
}

Merger::Merge Merger::merge_of(Token left, Token right) const {
  if (ranks_.empty()) return merges_[slot_of(left, right)];
  const std::optional<Token> joined =
      vocabulary_.find(std::string(vocabulary_.spelling(left)).append(vocabulary_.spelling(right)));
  return joined ? Merge{left, right, *joined, ranks_[*joined]} : Merge{};
}

Token Merger::require(std::string_view spelling, std::string_view user) const {
  const auto token = vocabulary_.find(spelling);
  if (!token) {
    malformed(fmt::format("{} needs {}, which is not in the vocabulary", user, excerpt(spelling)));
  }
  return *token;
}

std::size_t Merger::append_characters(std::string_view word, std::span<const Origin> spellers,
                                      std::vector<Token>& tokens) const {
  std::size_t dropped = 0;
  const auto has_token = [&](unsigned char byte) { return byte_tokens_[byte].has_value(); };
  // As in `tokenizers`, the unknown token is written late, even after byte tokens that follow it.
  bool owes_unknown = false;
  for (std::size_t at = 0; at < word.size();) {
    const std::string_view character = word.substr(at, character_at(word, at).length);
    at += character.size();
    if (const auto token = find(character, spellers)) {
      if (std::exchange(owes_unknown, false)) tokens.push_back(*unknown_);
      tokens.push_back(*token);
    } else if (std::ranges::all_of(character, has_token)) {
      for (const unsigned char byte : character) tokens.push_back(*byte_tokens_[byte]);
    } else if (unknown_) {
      if (owes_unknown && !fuse_unknown_) tokens.push_back(*unknown_);
      owes_unknown = true;
    } else {
      ++dropped;
    }
  }
  if (owes_unknown) tokens.push_back(*unknown_);
  return dropped;
}

void Merger::merge(std::vector<Token>& tokens, std::size_t begin,
                   std::span<const Origin> spellers) const {
  // A linked list. `rank` and `result` tell of merging a symbol with the next.
  struct Symbol {
    Token token;
    int previous;
    int next;
    int rank = kNone;
    Token result = 0;
  };
  const int count = static_cast<int>(tokens.size() - begin);
  std::vector<Symbol> symbols;
  symbols.reserve(count);
  for (int at = 0; at < count; ++at) {
    symbols.push_back({tokens[begin + at], at - 1, at + 1 < count ? at + 1 : kNone});
  }

  // The rank above the position, so that the best pair comes first, and the leftmost of equals.
  std::vector<std::uint64_t> storage;
  storage.reserve(count);
  std::priority_queue queue(std::greater<>(), std::move(storage));
  const auto offer = [&](int at) {
    Symbol& symbol = symbols[at];
    symbol.rank = kNone;
    if (symbol.next == kNone) return;
    const Merge found = merge_of(symbol.token, symbols[symbol.next].token);
    if (found.rank == kNone || !may_spell(spellers, Origin::kInput, found.result)) return;
    symbol.rank = found.rank;
    symbol.result = found.result;
    queue.push(static_cast<std::uint64_t>(found.rank) << 32 | at);
  };
  for (int at = 0; at < count; ++at) offer(at);

  while (!queue.empty()) {
    const auto rank = static_cast<int>(queue.top() >> 32);
    const auto at = static_cast<int>(queue.top() & 0xFFFFFFFF);
    queue.pop();
    Symbol& symbol = symbols[at];
    if (symbol.rank != rank) continue;  // One of the pair has merged with another since.
    symbols[symbol.next].rank = kNone;
    symbol.next = symbols[symbol.next].next;
    symbol.token = symbol.result;
    if (symbol.next != kNone) symbols[symbol.next].previous = at;
    if (symbol.previous != kNone) offer(symbol.previous);
    offer(at);
  }

  tokens.resize(begin);
  for (int at = 0; at != kNone; at = symbols[at].next) tokens.push_back(symbols[at].token);
}

}  // namespace pd::bpe

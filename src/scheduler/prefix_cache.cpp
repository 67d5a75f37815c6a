#include "scheduler/prefix_cache.h"

#include <algorithm>
#include <climits>

#include "device/kv_pages.h"

namespace pd {
namespace {

std::size_t cost(std::span<const Token> tokens) {
  return round_up<std::size_t>(tokens.size(), kPageTokens);
}

}  // namespace

int common_length(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

int PrefixCache::longest_entry() const {
  return static_cast<int>(std::min<std::size_t>(budget_, INT_MAX) / kPageTokens * kPageTokens);
}

std::optional<Prefix> PrefixCache::find(std::span<const Token> tokens) const {
  Prefix best;
  for (const Entry& entry : entries_) {
    const int length = common_length(entry.tokens, tokens);
    if (length > best.length) best = {entry.seq, length};
  }
  if (best.length == 0) return std::nullopt;
  return best;
}

std::vector<SeqId> PrefixCache::insert(SeqId seq, std::span<const Token> tokens) {
  std::vector<SeqId> dropped;
  Entry newest = {seq, {tokens.begin(), tokens.end()}};
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const std::size_t shared = common_length(entry->tokens, tokens);
    if (shared < std::min(entry->tokens.size(), tokens.size())) {
      ++entry;
      continue;
    }
    // One is the start of the other, and the longer serves for both.
    positions_ -= cost(entry->tokens);
    if (entry->tokens.size() > newest.tokens.size()) std::swap(*entry, newest);
    dropped.push_back(entry->seq);
    entry = entries_.erase(entry);
    if (newest.seq != seq) break;
  }
  positions_ += cost(newest.tokens);
  entries_.push_back(std::move(newest));
  while (entries_.size() > kMaxEntries || positions_ > budget_) {
    positions_ -= cost(entries_.front().tokens);
    dropped.push_back(entries_.front().seq);
    entries_.pop_front();
  }
  return dropped;
}

std::vector<SeqId> PrefixCache::clear() {
  std::vector<SeqId> dropped;
  dropped.reserve(entries_.size());
  for (const Entry& entry : entries_) dropped.push_back(entry.seq);
  entries_.clear();
  positions_ = 0;
  return dropped;
}

}  // namespace pd

#include "scheduler/prefix_cache.h"

#include <algorithm>

namespace pd {
namespace {

int common_length(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace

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
  std::erase_if(entries_, [&](const Entry& entry) {
    const bool extended = common_length(entry.tokens, tokens) == std::ssize(entry.tokens);
    if (extended) dropped.push_back(entry.seq);
    return extended;
  });
  entries_.push_back({seq, {tokens.begin(), tokens.end()}});
  if (entries_.size() > kMaxEntries) {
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
  return dropped;
}

}  // namespace pd

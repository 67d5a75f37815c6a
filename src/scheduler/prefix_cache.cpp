#include "scheduler/prefix_cache.h"

#include <algorithm>

namespace pd {

int common_length(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

int resume_point(const Retention& retention, const Positions& held, int wanted,
                 const Positions& stops) {
  for (const int stop : stops) {
    if (stop < wanted && retention.latest(held, stop) != stop) wanted = stop;
  }
  return retention.latest(held, wanted);
}

PrefixCache::Found PrefixCache::find(std::span<const Token> tokens, const std::string& salt,
                                     const Positions& stops) const {
  Found best;
  for (const Entry& entry : entries_) {
    const int shared = entry.salt == salt ? common_length(entry.tokens, tokens) : 0;
    if (shared <= best.length) continue;
    const int length = resume_point(retention_, entry.held, shared, stops);
    if (length > best.length) best = {{entry.seq, length}, entry.held};
  }
  return best;
}

Prefix PrefixCache::find_shared(std::span<const Token> tokens, const std::string& salt) const {
  Prefix best;
  for (const Entry& entry : entries_) {
    const int length = entry.salt == salt ? common_length(entry.tokens, tokens) : 0;
    if (length > best.length) best = {entry.seq, length};
  }
  return best;
}

std::vector<SeqId> PrefixCache::insert(Entry newest, std::size_t room) {
  std::vector<SeqId> dropped;
  const SeqId seq = newest.seq;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const std::size_t shared = common_length(entry->tokens, newest.tokens);
    const bool is_longer = entry->tokens.size() > newest.tokens.size();
    const auto is_lacking = [&](int at) { return retention_.latest(entry->held, at) != at; };
    if (entry->salt != newest.salt ||
        shared < std::min(entry->tokens.size(), newest.tokens.size()) ||
        (is_longer && std::ranges::any_of(newest.held, is_lacking))) {
      ++entry;
      continue;
    }
    // One is the start of the other, and the longer serves for both.
    bytes_ -= entry->bytes;
    if (is_longer) std::swap(*entry, newest);
    dropped.push_back(entry->seq);
    entry = entries_.erase(entry);
    if (newest.seq != seq) break;
  }
  bytes_ += newest.bytes;
  entries_.push_back(std::move(newest));
  for (const SeqId old : shrink_to(room)) dropped.push_back(old);
  return dropped;
}

std::vector<SeqId> PrefixCache::shrink_to(std::size_t room) {
  std::vector<SeqId> dropped;
  for (; entries_.size() > kMaxEntries || bytes_ > room; entries_.pop_front()) {
    dropped.push_back(entries_.front().seq);
    bytes_ -= entries_.front().bytes;
  }
  return dropped;
}

}  // namespace pd

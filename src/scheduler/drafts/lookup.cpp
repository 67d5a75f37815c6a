#include "scheduler/drafts/lookup.h"

#include <algorithm>
#include <utility>

#include "base/random.h"

namespace pd {
namespace {

constexpr std::size_t kSlots = 1 << 14;
constexpr int kShortestRepeat = 2;
constexpr int kLongestCompared = 32;
constexpr int kMostPlaces = 128;

}  // namespace

std::size_t Lookup::slot(std::span<const Token> tokens, int end) {
  return random_bits(tokens[end - 2], tokens[end - 1]) % kSlots;
}

void Lookup::follow(std::span<const Token> tokens) {
  const int end = static_cast<int>(tokens.size());
  latest_.resize(kSlots);
  for (int place = static_cast<int>(earlier_.size()); place < end; ++place) {
    earlier_.push_back(
        place < kShortestRepeat ? 0 : std::exchange(latest_[slot(tokens, place)], place));
    length_ = length_ > 0 && tokens[source_] == tokens[place] ? length_ + 1 : 0;
    ++source_;
  }
  if (end < kShortestRepeat) return;

  // A repeat that is under way is kept, unless another is longer.
  int place = latest_[slot(tokens, end)];
  for (int tried = 0; place > 0 && tried < kMostPlaces && length_ < kLongestCompared; ++tried) {
    int length = 0;
    while (length < std::min(place, kLongestCompared) &&
           tokens[place - 1 - length] == tokens[end - 1 - length]) {
      ++length;
    }
    if (length > length_ && length >= kShortestRepeat) {
      source_ = place;
      length_ = length;
    }
    place = earlier_[place];
  }
}

Draft Lookup::guess(std::span<const Token> tokens, int most) const {
  Draft draft;
  // A repeat that reaches the end goes round again.
  const auto period = static_cast<int>(tokens.size()) - source_;
  for (int i = 0; length_ > 0 && i < most; ++i)
    draft.push_back({tokens[source_ + i % period], ground_of_repeat(length_ + i)});
  return draft;
}

}  // namespace pd

#include "device/expert_cache.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace pd {
namespace {

constexpr float kTokensRemembered = 50;
// A copy costs about as much as a miss, so an expert must be clearly ahead of the one that it
// ousts.
constexpr float kLead = 3;

}  // namespace

ExpertCache::ExpertCache(int experts, int slots, int chosen)
    : capacity_(slots),
      most_moves_(std::max(chosen / 4, 1)),
      slots_(experts, kNowhere),
      scores_(experts) {}

std::vector<ExpertCache::Move> ExpertCache::advance() {
  for (const auto [expert, slot] : std::exchange(moving_, {})) slots_[expert] = slot;
  while (std::ssize(moving_) < most_moves_) {
    int best = kNowhere;
    int worst = kNowhere;
    for (int expert = 0; expert < std::ssize(slots_); ++expert) {
      if (slots_[expert] != kNowhere) {
        if (worst == kNowhere || scores_[expert] < scores_[worst]) worst = expert;
      } else if (scores_[expert] > (best == kNowhere ? 0 : scores_[best]) &&
                 std::ranges::count(moving_, expert, &Move::expert) == 0) {
        best = expert;
      }
    }
    if (best == kNowhere) break;
    if (used_ < capacity_) {
      moving_.push_back({best, used_++});
    } else if (worst != kNowhere && scores_[best] >= scores_[worst] + kLead) {
      moving_.push_back({best, std::exchange(slots_[worst], kNowhere)});
    } else {
      break;
    }
  }
  return moving_;
}

void ExpertCache::note(std::span<const int> chosen, int rows) {
  const float kept = std::exp(static_cast<float>(-rows) / kTokensRemembered);
  for (float& score : scores_) score *= kept;
  const float each = (1 - kept) * kTokensRemembered / static_cast<float>(rows);
  for (const int expert : chosen) scores_[expert] += each;
}

void ExpertCache::clear() {
  used_ = 0;
  moving_.clear();
  std::ranges::fill(slots_, kNowhere);
  std::ranges::fill(scores_, 0.0F);
}

}  // namespace pd

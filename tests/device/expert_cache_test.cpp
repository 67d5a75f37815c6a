#include "device/expert_cache.h"

#include <gmock/gmock.h>

#include <random>

namespace pd {
namespace {

using testing::ElementsAre;
constexpr int kNo = ExpertCache::kNowhere;

void step(ExpertCache& cache, const std::vector<int>& chosen, int times = 1) {
  for (int i = 0; i < times; ++i) {
    cache.advance();
    cache.note(chosen, 1);
  }
}

TEST(ExpertCache, AnExpertArrivesAStepAfterItsCopyBegins) {
  ExpertCache cache(4, 2, 1);
  step(cache, {3}, 2);
  EXPECT_THAT(cache.slots(), ElementsAre(kNo, kNo, kNo, kNo));
  step(cache, {3});
  EXPECT_THAT(cache.slots(), ElementsAre(kNo, kNo, kNo, 0));
  cache.clear();
  EXPECT_THAT(cache.advance(), testing::IsEmpty());
  EXPECT_THAT(cache.slots(), testing::Each(kNo));
}

TEST(ExpertCache, FollowsALastingChangeButNotAPassingOne) {
  ExpertCache cache(4, 2, 2);
  step(cache, {0, 1}, 30);
  step(cache, {0, 2}, 5);
  EXPECT_THAT(cache.slots(), ElementsAre(0, 1, kNo, kNo));
  step(cache, {0, 2}, 30);
  EXPECT_THAT(cache.slots(), ElementsAre(0, kNo, 1, kNo));
}

TEST(ExpertCache, NeverReadsASlotThatHoldsAnotherExpertOrIsBeingWritten) {
  std::minstd_rand random(1);
  for (const int slots : {0, 1, 5, 16}) {
    ExpertCache cache(16, slots, 8);
    std::vector<int> held(slots, kNo);
    for (int token = 0; token < 2000; ++token) {
      const std::vector<ExpertCache::Move> moves = cache.advance();
      for (const auto [expert, slot] : moves) held.at(slot) = kNo;
      for (int expert = 0; expert < 16; ++expert) {
        const int slot = cache.slots()[expert];
        ASSERT_TRUE(slot == kNo || held.at(slot) == expert);
      }
      for (const auto [expert, slot] : moves) held[slot] = expert;
      std::vector<int> chosen(3);
      for (int& expert : chosen) expert = static_cast<int>(token / 100 + random() % 7) % 16;
      cache.note(chosen, 1);
    }
    EXPECT_THAT(held, testing::Not(testing::Contains(kNo)));
  }
}

}  // namespace
}  // namespace pd

// The parts of drafting that need no runner.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/random.h"
#include "scheduler/drafts/lengths.h"
#include "scheduler/drafts/lookup.h"
#include "scheduler/drafts/step_times.h"

namespace pd {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::vector<Token> looked_up(const std::vector<Token>& tokens, int most) {
  Lookup lookup;
  lookup.follow(tokens);
  std::vector<Token> guessed;
  for (const Guess guess : lookup.guess(tokens, most)) guessed.push_back(guess.token);
  return guessed;
}

TEST(Lookup, GoesOnFromTheLongestRepeatAndThenTheLatest) {
  EXPECT_THAT(looked_up({5, 1, 2, 7, 8, 6, 1, 2, 9, 5, 1, 2}, 2), ElementsAre(7, 8));
  EXPECT_THAT(looked_up({5, 1, 2, 7, 8, 6, 1, 2, 9, 4, 1, 2}, 2), ElementsAre(9, 4));
  EXPECT_THAT(looked_up({1, 2, 1, 2}, 5), ElementsAre(1, 2, 1, 2, 1));
  EXPECT_THAT(looked_up({1, 2, 3, 2}, 5), IsEmpty());
  EXPECT_THAT(looked_up({1}, 5), IsEmpty());
}

TEST(Lookup, FindsItsPlaceAgainAfterAnEdit) {
  constexpr int kLength = 5000;
  std::vector<Token> tokens(kLength);
  for (int i = 0; i < kLength; ++i) tokens[i] = static_cast<Token>(random_bits(1, i) % 30);
  Lookup lookup;
  int wrong = 0;
  for (int i = 0; i < kLength; ++i) {
    lookup.follow(tokens);
    const Token next = i % 500 == 0 ? 99 : tokens[i];
    const Draft draft = lookup.guess(tokens, 1);
    wrong += draft.empty() || draft.front().token != next;
    tokens.push_back(next);
  }
  EXPECT_LE(wrong, 10 * 6);
}

TEST(Acceptance, FollowsWhatHappensAndThenForgets) {
  Acceptance acceptance;
  const Ground sure = ground_of_model(0.99F);
  const float first = acceptance.chance(sure);
  EXPECT_GT(first, acceptance.chance(ground_of_model(0.1F)));
  EXPECT_GT(acceptance.chance(ground_of_repeat(20)), acceptance.chance(ground_of_repeat(2)));
  for (int i = 0; i < 40; ++i) acceptance.observe(sure, false);
  EXPECT_LT(acceptance.chance(sure), 0.1);
  EXPECT_LT(acceptance.chance(Ground::kAnyModel), 0.1);
  for (int i = 0; i < 1000; ++i) acceptance.age();
  EXPECT_NEAR(acceptance.chance(sure), first, 0.01);
}

std::vector<int> lengths_for(const std::vector<std::vector<float>>& chances, double token_cost,
                             double round = 0, int most_tokens = 64) {
  const auto step = [=](int tokens) { return 1 + token_cost * (tokens - 1); };
  return choose_lengths(chances, {step, round, most_tokens}).each;
}

TEST(DraftLengths, GrowWithTheChanceAndShrinkWithTheCost) {
  const std::vector<float> likely(8, 0.9F), even(8, 0.5F), unlikely(8, 0.1F);
  EXPECT_THAT(lengths_for({likely}, 0.05), ElementsAre(8));
  EXPECT_THAT(lengths_for({even}, 0.2), ElementsAre(1));       // 1.5 / 1.2 is 1.75 / 1.4
  EXPECT_THAT(lengths_for({even}, 0.1), ElementsAre(2));       // 1.46, against 1.44 for three
  EXPECT_THAT(lengths_for({even}, 0.1, 0.4), ElementsAre(0));  // the drafter takes the gain
  EXPECT_THAT(lengths_for({unlikely}, 0.1), ElementsAre(0));
  EXPECT_THAT(lengths_for({likely}, 1), ElementsAre(0));  // bound by arithmetic
  EXPECT_THAT(lengths_for({unlikely, likely, {}}, 0.01, 0, 6), ElementsAre(0, 3, 0));
}

TEST(StepTimes, IgnoreAStepThatWasHeldUpAndForgetOldSizes) {
  StepTimes times(0.1);
  times.add(1, 500);
  EXPECT_EQ(times.ms(1), 0);
  times.add(1, 10);
  EXPECT_DOUBLE_EQ(times.ms(1), 10);
  EXPECT_DOUBLE_EQ(times.ms(5), 14);
  for (const double ms : {30, 30, 900}) times.add(5, ms);
  EXPECT_DOUBLE_EQ(times.ms(5), 30);
  EXPECT_GT(times.ms(3), 14);
  for (int i = 0; i < 300; ++i) times.add(1, 20);
  EXPECT_DOUBLE_EQ(times.ms(5), 28);
}

}  // namespace
}  // namespace pd

#include "device/sampling.h"

#include <cmath>

#include "support/support.h"

namespace pd {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

// How often each token is drawn, when their probabilities are 0.1, 0.4, 0.3 and 0.2.
void expect_shares(const Sampling& rules, const std::vector<double>& expected) {
  const std::vector logits = {std::log(1.0F), std::log(4.0F), std::log(3.0F), std::log(2.0F)};
  constexpr int kDraws = 20000;
  std::vector<double> shares(logits.size());
  for (int position = 0; position < kDraws; ++position)
    shares[sample(logits, rules, position, {})] += 1.0 / kDraws;
  EXPECT_THAT(shares, Pointwise(DoubleNear(0.012), expected));
}

TEST(Sampling, DrawsFollowTheFilteredDistribution) {
  expect_shares({}, {0, 1, 0, 0});
  expect_shares({.temperature = 1}, {0.1, 0.4, 0.3, 0.2});
  expect_shares({.temperature = 0.5F}, {1 / 30.0, 16 / 30.0, 9 / 30.0, 4 / 30.0});
  expect_shares({.temperature = 1, .top_k = 2}, {0, 4 / 7.0, 3 / 7.0, 0});
  expect_shares({.temperature = 1, .top_k = 99}, {0.1, 0.4, 0.3, 0.2});
  expect_shares({.temperature = 1, .top_p = 0.75F}, {0, 4 / 9.0, 3 / 9.0, 2 / 9.0});
  expect_shares({.temperature = 1, .top_p = 0}, {0, 1, 0, 0});
  expect_shares({.temperature = 1, .min_p = 0.6F}, {0, 4 / 7.0, 3 / 7.0, 0});
  // top-p counts only what top-k has left: 7 of 9 is enough.
  expect_shares({.temperature = 1, .top_k = 3, .top_p = 0.75F}, {0, 4 / 7.0, 3 / 7.0, 0});
  expect_shares({.temperature = 1e-30F}, {0, 1, 0, 0});
}

TEST(Sampling, SeedsGiveDifferentDraws) {
  const std::vector<float> flat(1000);
  EXPECT_NE(sample(flat, {.temperature = 1, .seed = 1}, 5, {}),
            sample(flat, {.temperature = 1, .seed = 2}, 5, {}));
}

TEST(Sampling, PenaltyAppliesOnceAndLowersEitherSign) {
  const std::vector<Token> seen = {0, 0, 0};
  EXPECT_EQ(sample(std::vector{4.0F, 1.5F}, {.repeat_penalty = 2}, 3, seen), 0);
  EXPECT_EQ(sample(std::vector{4.0F, 2.5F}, {.repeat_penalty = 2}, 3, seen), 1);
  EXPECT_EQ(sample(std::vector{-1.0F, -1.5F}, {.repeat_penalty = 2}, 3, seen), 1);
}

TEST(Sampling, TiesGoToTheLowestIdAndNanToNone) {
  EXPECT_EQ(sample(std::vector{0.0F, 2.0F, 2.0F}, {}, 0, {}), 1);
  EXPECT_EQ(sample(std::vector{5.0F, NAN}, {}, 0, {}), kNoToken);
  EXPECT_EQ(sample(std::vector{5.0F, INFINITY}, {.temperature = 1}, 0, {}), kNoToken);
}

TEST(Sampling, RefusesValuesOutOfRange) {
  EXPECT_THAT(test::error_of([] { check_sampling({.temperature = NAN}); }),
              testing::HasSubstr("temperature"));
  EXPECT_THAT(test::error_of([] { check_sampling({.top_p = 1.5F}); }), testing::HasSubstr("top-p"));
}

TEST(Sampling, BiasesAndMasksComeBeforeTheFilters) {
  const std::vector logits = {4.0F, 3.0F, 1.0F};
  EXPECT_EQ(sample(logits, {}, 0, {}, {.biases = {{2, 3.5F}}}), 2);
  EXPECT_EQ(sample(logits, {}, 0, {}, {.allowed = {0b110}}), 1);
  EXPECT_EQ(sample(logits, {.temperature = 9, .top_k = 1}, 0, {}, {.allowed = {0b100}}), 2);
  EXPECT_EQ(sample(std::vector{NAN, 1.0F}, {}, 0, {}, {.allowed = {0b10}}), kNoToken);
}

}  // namespace
}  // namespace pd

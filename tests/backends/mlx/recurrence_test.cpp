#include "backends/mlx/module/recurrence.h"

#include <gtest/gtest.h>
#include <mlx/random.h>

namespace pd::mlx {
namespace {

constexpr int kKeyDim = 12;
constexpr int kValueDim = 10;

mx::array normal(const mx::Shape& shape, int seed) {
  return mx::random::normal(shape, mx::float32, mx::random::key(seed));
}

mx::array unit_length(const mx::array& x) {
  return x * mx::rsqrt(mx::sum(mx::square(x), -1, /*keepdims=*/true));
}

// Two key heads, each shared by three heads.
Recurrence::Tokens random_run(int count) {
  return {normal({count, 2, 1, kKeyDim}, 1), unit_length(normal({count, 2, 1, kKeyDim}, 2)),
          normal({count, 2, 3, kValueDim}, 3), -0.05F * mx::abs(normal({count, 2, 3, 1}, 4)),
          mx::sigmoid(normal({count, 2, 3, 1}, 5))};
}

// The matrix form against the same tokens one at a time, from a state that is not empty.
void expect_both_forms_agree(const Recurrence::Tokens& tokens) {
  const auto error = [](const mx::array& found, const mx::array& expected) {
    return mx::sqrt(mx::sum(mx::square(found - expected)) / mx::sum(mx::square(expected)))
        .item<float>();
  };
  for (const bool delta : {false, true}) {
    SCOPED_TRACE(delta ? "the delta rule" : "Mamba-2");
    const Recurrence recur(delta);
    mx::array memory = normal({2, 3, kKeyDim, kValueDim}, 6);
    mx::array expected_memory = memory;
    std::vector<mx::array> expected;
    for (int at = 0; at < tokens.v.shape(0); ++at) {
      const auto one = [&](const mx::array& all) { return part(all, 0, {at, at + 1}); };
      expected.push_back(recur({one(tokens.q), one(tokens.k), one(tokens.v), one(tokens.log_decay),
                                one(tokens.strength)},
                               expected_memory));
    }
    EXPECT_LT(error(recur(tokens, memory), mx::concatenate(expected, 0)), 1e-5F);
    EXPECT_LT(error(memory, expected_memory), 1e-5F);
  }
}

TEST(MlxRecurrence, TakesAnyNumberOfTokens) {
  for (const int count : {2, 3, 17, 63, 64, 65, 150}) {
    SCOPED_TRACE(count);
    expect_both_forms_agree(random_run(count));
  }
}

TEST(MlxRecurrence, OneKeyMayBeRepeatedAtFullStrengthWithoutDecay) {
  Recurrence::Tokens tokens = random_run(130);
  tokens.k = mx::broadcast_to(part(tokens.k, 0, {0, 1}), tokens.k.shape());
  tokens.strength = mx::ones_like(tokens.strength);
  tokens.log_decay = mx::zeros_like(tokens.log_decay);
  expect_both_forms_agree(tokens);
}

TEST(MlxRecurrence, WeakDecaysCountAfterStrongOnes) {
  for (const float strong : {-100.0F, -1e6F, -3e38F}) {
    SCOPED_TRACE(strong);
    Recurrence::Tokens tokens = random_run(130);
    tokens.log_decay =
        mx::where(normal(tokens.log_decay.shape(), 7) > 1.5F, mx::array(strong), tokens.log_decay);
    expect_both_forms_agree(tokens);
  }
}

}  // namespace
}  // namespace pd::mlx

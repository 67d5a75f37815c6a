// Holds `reference` to transformers, and shows that the suite would catch a prefill without RoPE.

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>

#include "backends/reference/reference.h"
#include "conformance/devices.h"
#include "device/compare.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

class Family : public testing::TestWithParam<const char*> {};
class PlainFamily : public Family {};
class HybridFamily : public Family {};

TEST_P(Family, ReferenceAgreesWithTransformers) {
  const auto model = family_model(GetParam());
  const Truth truth(model, random_tokens(1, 300, model->spec.vocab));
  std::ifstream expected(fixture("families") / GetParam() / "expected.txt");
  int lines = 0;
  for (int position = 0; expected >> position; ++lines) {
    const std::vector<float> logprobs = log_softmax(truth.logits.at(position));
    for (int i = 0; i < 5; ++i) {
      TokenLogprob pair;
      expected >> pair.id >> pair.logprob;
      EXPECT_NEAR(logprobs.at(pair.id), pair.logprob, 2e-4) << "at position " << position;
    }
  }
  EXPECT_EQ(lines, 8);
}

TEST_P(HybridFamily, StepsShorterThanAConvolutionChangeNothing) {
  const auto model = family_model(GetParam());
  const std::vector<Token> tokens = random_tokens(1, 21, model->spec.vocab);
  const Truth truth(model, tokens);
  const auto runner = make_reference_backend()->load(model, {});
  runner->open(1, std::nullopt);
  for (int start = 0, count = 1; start < std::ssize(tokens); start += count++) {
    const auto first = tokens.begin() + start;
    const ItemResult result = run_item(*runner, {0, model->spec.layer_count()},
                                       {.seq = 1,
                                        .start = start,
                                        .tokens = {first, first + count},
                                        .outputs = 1,
                                        .want_logits = true});
    EXPECT_EQ(result.logits, truth.logits[start + count - 1]) << "from " << start;
  }
}

// Rotating the keys after a prefill without positions repairs the first layer and no other.
TEST_P(PlainFamily, RopeLeftOutOfPrefillIsBeyondEveryTolerance) {
  const auto model = family_model(GetParam());
  const ModelSpec& spec = model->spec;
  const AttentionSpec& attention = spec.attention(0);
  const auto without_rope = family_model(GetParam());
  without_rope->spec.ropes = {Rope()};
  constexpr int kLength = 65;
  const std::vector<Token> tokens = random_tokens(1, kLength, spec.vocab);

  Truth faulty(without_rope, tokens);
  const int half = attention.head_dim / 2;
  std::vector<float> angles(attention.head_dim);
  for (const KvSlab& slab : faulty.kv) {
    for (int position = 0; position < kLength; ++position) {
      spec.ropes[0].angles(position, angles);
      for (int pair = 0; pair < attention.kv_heads * half; ++pair) {
        const int i = pair % half;
        float* key =
            reinterpret_cast<float*>(slab.key(position)) + pair / half * attention.head_dim + i;
        const float a = key[0];
        key[0] = a * angles[i] - key[half] * angles[half + i];
        key[half] = key[half] * angles[i] + a * angles[half + i];
      }
    }
  }
  const Truth truth(model, tokens);
  const Disagreement found =
      compare({faulty.kv, faulty.logits.back()}, {truth.kv, truth.logits.back()});
  EXPECT_LT(found.layers[0].keys, 1e-5);
  for (const Device& device : all_devices())
    EXPECT_GT(found.worst_kv(), 2 * device.tolerance.kv) << device.name;
}

INSTANTIATE_TEST_SUITE_P(All, Family, testing::ValuesIn(all_families()),
                         [](const auto& test) { return std::string(test.param); });
INSTANTIATE_TEST_SUITE_P(Hybrid, Family, testing::ValuesIn(kHybridFamilies),
                         [](const auto& test) { return std::string(test.param); });
INSTANTIATE_TEST_SUITE_P(All, HybridFamily, testing::ValuesIn(kHybridFamilies),
                         [](const auto& test) { return std::string(test.param); });
INSTANTIATE_TEST_SUITE_P(All, PlainFamily, testing::ValuesIn(kFamilies),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace pd::test

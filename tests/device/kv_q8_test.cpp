#include "device/kv_q8.h"

#include <gtest/gtest.h>

#include "device/retention.h"
#include "model/spec_identity.h"
#include "support/q8_numbers.h"
#include "support/specs.h"

namespace pd {
namespace {

using test::rounded_to_q8;

// The largest number alone decides a block's step.
TEST(Q8, EveryLargestNumberRoundsOnceAndClosely) {
  for (std::uint16_t bits = 0; bits < 0x7C00; ++bits) {
    float largest = 0;
    convert(&bits, DType::kF16, &largest, DType::kF32, 1);
    const float step = q8::step_of(q8::scale_for(largest));
    const std::vector<float> once = rounded_to_q8({-largest, 0.37F * largest}, 2);
    ASSERT_EQ(once[0], -static_cast<float>(q8::code_of(largest, step)) * step) << largest;
    ASSERT_EQ(rounded_to_q8(once, 2), once) << largest;
    ASSERT_LE(step, std::max(largest * 1.125F / q8::kMostCode, q8::step_of(q8::kLeastScale)));
    ASSERT_NEAR(once[0], -largest, step < 512 ? 0.57F * step : step);
  }
}

TEST(Q8, AnOutlierOrANanStaysInItsBlock) {
  std::vector<float> head(40);
  for (int i = 0; i < std::ssize(head); ++i) head[i] = random_unit(1, i) - 0.5F;
  const std::vector<float> plain = rounded_to_q8(head, 40);
  for (const float odd : {400.0F, 65520.0F, -INFINITY, NAN}) {
    head[20] = odd;
    const std::vector<float> found = rounded_to_q8(head, 40);
    for (int i = 0; i < std::ssize(head); ++i) {
      if (i / q8::kBlock == 1) {
        EXPECT_EQ(std::isnan(found[i]), odd != 400) << i;
      } else {
        EXPECT_EQ(found[i], plain[i]) << i;
      }
    }
  }
}

TEST(Q8, ChangesTheSizeOfPagesAndAModelsKeyButNotSlabs) {
  ModelSpec spec = test::plain_spec({.layers = 3, .heads = 4, .kv_heads = 2, .head_dim = 72});
  spec.layers[2].mixer = LatentAttentionSpec{.latent = 512, .rope_dim = 64};
  const ModelSpec plain = spec;
  spec.kv_type = KvType::kQ8;
  const Retention retention(spec);
  EXPECT_EQ(retention.position_bytes(), 2 * 4 * (72 + 5) + 576 + 36);
  EXPECT_EQ(retention.bytes({100}, 40), 60 * retention.position_bytes());
  EXPECT_EQ(retention.slab_bytes({100}, 40), Retention(plain).bytes({100}, 40));
  EXPECT_NE(spec_identity_text(spec), spec_identity_text(plain));
}

}  // namespace
}  // namespace pd

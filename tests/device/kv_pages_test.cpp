#include "device/kv_pages.h"

#include <gtest/gtest.h>

#include "support/specs.h"

namespace pd {
namespace {

// Hands out addresses, and no memory.
class CountedMemory : public KvMemory {
 public:
  std::byte* allocate(std::size_t bytes) override {
    most_ = std::max(most_, used_ += bytes);
    return &anywhere_;
  }
  void free(std::byte* /*block*/, std::size_t bytes) override { used_ -= bytes; }
  void copy(const std::byte* /*from*/, std::byte* /*to*/, std::size_t /*bytes*/) override {}
  void zero(std::byte* /*block*/, std::size_t /*bytes*/) override {}

  double used_gib() const { return static_cast<double>(used_) / (1 << 30); }
  double most_gib() const { return static_cast<double>(most_) / (1 << 30); }

 private:
  std::byte anywhere_{};
  std::size_t used_ = 0;
  std::size_t most_ = 0;
};

// Five layers in six have a window of 1,024 and 16 KV heads of 256. The sixth has 4 of 512.
ModelSpec gemma_4_31b() {
  ModelSpec spec = test::plain_spec({.layers = 60, .heads = 32, .kv_heads = 16, .head_dim = 256});
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    AttentionSpec& attention = spec.attention(layer);
    if (layer % 6 < 5) {
      attention.window = 1024;
    } else {
      attention.kv_heads = 4;
      attention.head_dim = 512;
    }
  }
  return spec;
}

TEST(KvPages, ALongSequenceAtTheShapeOfGemma4HoldsUnderFourGib) {
  constexpr int kLength = 32768;
  constexpr int kStep = 256;
  const ModelSpec spec = gemma_4_31b();
  ASSERT_EQ(spec.position_bytes() * kLength, (std::size_t{55} << 30) / 2);
  const Retention retention(spec);
  std::vector<std::size_t> page_bytes;
  for (const auto& group : retention.groups())
    page_bytes.push_back(kPageTokens * group.position_bytes);
  CountedMemory memory;
  KvPages pages(memory, retention, page_bytes, std::size_t{4} << 30);
  EXPECT_GT(pages.positions_that_fit(kStep), kLength);

  pages.open(1, std::nullopt);
  ASSERT_TRUE(pages.reserve(1, {0, kLength}, {}));
  for (int start = 0; start < kLength; start += kStep) {
    const Item item = {.seq = 1, .start = start, .tokens = std::vector<Token>(kStep)};
    ASSERT_TRUE(pages.prepare(item, {0, spec.layer_count()}, {}));
    pages.give_back(1, item.end(), {});
  }
  EXPECT_DOUBLE_EQ(memory.used_gib(), 2.5 + 50.0 / 64);
  EXPECT_LT(memory.most_gib(), 3.5);
  pages.close(1);
  EXPECT_EQ(memory.used_gib(), 0);
}

}  // namespace
}  // namespace pd

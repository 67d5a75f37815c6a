#include "backends/mlx/module/kv_cache.h"

#include <gtest/gtest.h>
#include <mlx/transforms.h>

#include "support/q8_numbers.h"

namespace pd::mlx {
namespace {

// Writes `value` at the positions, and gives the address of the keys.
const float* fill(KvCache& cache, Range positions, float value) {
  const mx::array fresh = mx::full({1, 2, positions.size(), 4}, value);
  cache.write(positions.begin, {fresh, fresh});
  mx::eval(cache.arrays());
  mx::synchronize();
  return cache.arrays()[0].data<float>();
}

int room(const KvCache& cache) { return cache.arrays()[0].shape(2); }

float key_at(const KvCache& cache, int position) {
  return mx::max(cache.keys({position, position + 1})).item<float>();
}

TEST(MlxKvCache, GrowsInStepsAndIsWrittenInPlace) {
  KvCache cache({.kv_heads = 2, .head_dim = 4}, DType::kF32);
  const float* memory = fill(cache, {0, 250}, 1);
  for (int at = 250; at < 256; ++at) EXPECT_EQ(fill(cache, {at, at + 1}, 2), memory);
  EXPECT_EQ(room(cache), 256);
  fill(cache, {256, 257}, 3);
  EXPECT_EQ(room(cache), 512);
  EXPECT_EQ(key_at(cache, 255), 2);
  cache.shrink(100);
  EXPECT_EQ(room(cache), 256);
  EXPECT_EQ(key_at(cache, 99), 1);
}

TEST(MlxKvCache, WhatLeavesAWindowTakesNoRoom) {
  KvCache cache({.kv_heads = 2, .head_dim = 4}, DType::kF32);
  fill(cache, {0, 10}, 1);
  fill(cache, {10, 600}, 2);
  fill(cache, {5000, 5010}, 3);
  EXPECT_EQ(room(cache), 768);
  EXPECT_FALSE(cache.keep_only({{0, 10}, {590, 6000}}, 581));
  EXPECT_TRUE(cache.keep_only({{0, 10}, {590, 6000}}, 580));
  fill(cache, {5010, 5011}, 4);
  EXPECT_EQ(room(cache), 256);
  for (const auto& [position, key] : {std::pair{9, 1}, {590, 2}, {5009, 3}, {5010, 4}}) {
    EXPECT_EQ(key_at(cache, position), key);
  }
}

TEST(MlxKvCache, ACopySharesMemoryUntilItIsWritten) {
  KvCache cache({.kv_heads = 2, .head_dim = 4}, DType::kF32);
  const float* memory = fill(cache, {0, 10}, 1);
  KvCache copy = cache;
  EXPECT_EQ(copy.arrays()[0].data<float>(), memory);
  EXPECT_NE(fill(copy, {5, 6}, 2), memory);
  EXPECT_EQ(key_at(cache, 5), 1);
  EXPECT_EQ(key_at(copy, 5), 2);
}

TEST(MlxKvCache, HoldsQ8AndRoundsAsTheHostDoes) {
  constexpr int kCount = KvCache::kGrowth;
  for (const DType type : {DType::kF32, DType::kF16}) {
    for (const int dim : {10, 64, 72}) {
      const std::vector<float> numbers = test::numbers_of_every_size(2 * kCount * dim);
      const mx::array fresh(numbers.data(), {1, 2, kCount, dim});
      KvCache cache({.kv_heads = 2, .head_dim = dim}, type, std::make_shared<KvCoder>(type));
      cache.write(0, {fresh, fresh});
      std::size_t bytes = 0;
      for (const mx::array& held : cache.arrays()) bytes += held.nbytes();
      EXPECT_EQ(bytes, 4 * kCount * q8::bytes_for(dim));

      const mx::array found = mx::contiguous(mx::astype(cache.values({0, kCount}), mx::float32));
      mx::eval(found);
      EXPECT_EQ(test::count_unequal({found.data<float>(), found.data<float>() + found.size()},
                                    test::rounded_to_q8(numbers, dim)),
                0)
          << dim;
    }
  }
}

}  // namespace
}  // namespace pd::mlx

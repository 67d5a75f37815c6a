// Attention over pages of KV.

#include <algorithm>
#include <memory>

#include "backends/cpu/kernel_checks.h"
#include "backends/cpu/kv_layout.h"
#include "base/buffer.h"
#include "support/q8_numbers.h"
#include "support/specs.h"

namespace pd::cpu {
namespace {

// With a `latent`, so many numbers of a key are also its value.
void check_in(KvType type, int head_dim, int heads, Range positions, int window, bool with_sinks,
              int latent) {
  ModelSpec spec = test::plain_spec({.layers = 1, .kv_heads = 1, .head_dim = head_dim});
  spec.kv_type = type;
  if (latent > 0) {
    spec.layers[0].mixer = LatentAttentionSpec{.latent = latent, .rope_dim = head_dim - latent};
  }
  const KvLayout layout(spec);
  std::vector<float> keys = random_numbers(4, positions.end * head_dim, DType::kF16);
  std::vector<float> values = latent > 0 ? keys : random_numbers(5, keys.size(), DType::kF16);
  KvPages::Table pages;
  for (int position = 0; position < positions.end; ++position) {
    if (position % kPageTokens == 0) {
      const auto page = std::make_shared<Buffer>(layout.page_bytes()[0]);
      // NaNs, since a fresh page may hold anything.
      std::fill_n(page->data(), page->size(), std::byte{0xFF});
      pages.emplace_back(page, page->data());
    }
    const int at = position * head_dim;
    const int second_half = latent > 0 ? head_dim / 2 : 0;
    ASSERT_TRUE(
        layout.store(pages, 0, position, &keys[at], &values[at + second_half], DType::kF32));
  }

  if (type == KvType::kQ8) {
    keys = test::rounded_to_q8(keys, head_dim);
    values = test::rounded_to_q8(values, head_dim);
  }

  const std::size_t stride = (heads + 1) * head_dim;
  const std::vector<float> queries = random_numbers(6, positions.size() * stride);
  std::vector<float> sinks = random_numbers(13, heads);
  sinks.front() = heads > 1 ? -INFINITY : 5;
  const float scale = 0.75F / std::sqrt(static_cast<float>(head_dim));
  std::vector<double> expected(queries.size());
  for (int position = positions.begin; position < positions.end; ++position) {
    for (int head = 0; head < heads; ++head) {
      const std::size_t at = (position - positions.begin) * stride + head * head_dim;
      double total = with_sinks ? std::exp(sinks[head]) : 0;
      for (int key = window ? std::max(0, position - window + 1) : 0; key <= position; ++key) {
        double score = 0;
        for (int i = 0; i < head_dim; ++i) score += queries[at + i] * keys[key * head_dim + i];
        const double weight = std::exp(score * scale);
        total += weight;
        for (int i = 0; i < (latent > 0 ? latent : head_dim); ++i)
          expected[at + i] += weight * values[key * head_dim + i];
      }
      for (int i = 0; i < head_dim; ++i) expected[at + i] /= total;
    }
  }

  std::vector<float> out(queries.size());
  const Buffer scratch(sizeof(float) * attention_scratch_floats(layout.value_stride(0)));
  const Attention all = {.queries = queries.data(),
                         .out = out.data(),
                         .stride = stride,
                         .positions = positions,
                         .heads = heads,
                         .head_dim = head_dim,
                         .window = window,
                         .scale = scale,
                         .sinks = with_sinks ? sinks.data() : nullptr,
                         .pages = &pages,
                         .keys_offset = layout.keys_offset(0, 0),
                         .values_offset = layout.values_offset(0, 0),
                         .value_stride = layout.value_stride(0),
                         .latent = latent,
                         .coded = layout.is_coded()};
  SCOPED_TRACE(testing::Message() << heads << " heads of " << head_dim << " from position "
                                  << positions.begin << ", window " << window
                                  << (all.coded ? " in q8" : ""));
  CpuKernels::GetParam().attend(all, scratch.as<float>());
  EXPECT_TRUE(close(out, expected));

  std::vector<float> alone(queries.size());
  for (int row = 0; row < positions.size() * heads; ++row) {
    const std::size_t at = row / heads * stride + row % heads * head_dim;
    Attention one = all;
    one.queries = &queries[at];
    one.out = &alone[at];
    one.positions = {positions.begin + row / heads, positions.begin + row / heads + 1};
    one.heads = 1;
    if (with_sinks) one.sinks = &sinks[row % heads];
    CpuKernels::GetParam().attend(one, scratch.as<float>());
  }
  EXPECT_EQ(out, alone);
}

void check_attention(int head_dim, int heads, Range positions, int window, bool with_sinks = false,
                     int latent = 0) {
  for (const KvType type : {KvType::kF16, KvType::kQ8})
    check_in(type, head_dim, heads, positions, window, with_sinks, latent);
}

TEST_P(CpuKernels, AttentionCrossesPagesAndWindows) {
  for (const int head_dim : {2, 10, 64, 80, 512}) {
    for (const int window : {0, 1, 37}) {
      check_attention(head_dim, 1, {0, 1}, window);
      check_attention(head_dim, 7, {kPageTokens, kPageTokens + 1}, window);
      check_attention(head_dim, 3, {kPageTokens - 9, kPageTokens + 7}, window);
      check_attention(head_dim, 1, {2 * kPageTokens - 3, 2 * kPageTokens + 40}, window);
    }
  }
}

TEST_P(CpuKernels, ASinkCountsOnceOverAllPages) {
  for (const int window : {0, 5}) {
    check_attention(10, 1, {0, 3}, window, true);
    check_attention(64, 3, {2 * kPageTokens - 3, 2 * kPageTokens + 9}, window, true);
  }
}

TEST_P(CpuKernels, ALatentRowIsBothKeyAndValue) {
  for (const auto& [row_dim, latent] : {std::pair(4, 2), {34, 30}, {116, 96}, {576, 512}}) {
    check_attention(row_dim, 1, {0, 1}, 0, false, latent);
    check_attention(row_dim, 20, {kPageTokens - 1, kPageTokens + 1}, 0, false, latent);
    check_attention(row_dim, 1, {2 * kPageTokens - 3, 2 * kPageTokens + 40}, 0, false, latent);
  }
}

}  // namespace
}  // namespace pd::cpu

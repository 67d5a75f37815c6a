#include "model/quantised.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "model/model.h"
#include "model/quantiser.h"
#include "safetensors_writer.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::Each;
using testing::ElementsAre;

std::vector<float> row_of(const Matrix& matrix, int row) {
  std::vector<float> weights(matrix.cols);
  matrix.read_row(row, weights.data());
  return weights;
}

TEST(Scheme, RowsAreAsLongAsInTheFiles) {
  EXPECT_EQ(symmetric_scheme(4).row_bytes(64), 2 * 18);
  EXPECT_EQ(symmetric_scheme(8).row_bytes(32), 34);
  EXPECT_EQ(affine_scheme(5, 32, DType::kF16).row_bytes(32), 24);
  EXPECT_EQ(affine_scheme(3, 128, DType::kF32).row_bytes(128), 56);
  EXPECT_EQ(grouped_scheme(6).row_bytes(256), 210);
  EXPECT_EQ(grouped_scheme(2).row_bytes(256), 84);
  EXPECT_EQ(fp4_scheme(FactorType::kE8M0).row_bytes(2880), 90 * 17 + 4);
  EXPECT_EQ(fp4_scheme(FactorType::kE4M3).row_bytes(64), 36 + 4);
}

TEST(Scheme, OthersAreNotSupported) {
  for (const Scheme& scheme :
       {symmetric_scheme(3), grouped_scheme(1), grouped_scheme(8), fp8_scheme(16),
        table_scheme(4, 64, {}), table_scheme(3, 256, {{64}}), Scheme{4, 64, 64},
        affine_scheme(1, 32, DType::kF16), affine_scheme(7, 32, DType::kF16),
        affine_scheme(4, 16, DType::kF16), affine_scheme(4, 256, DType::kF16)}) {
    EXPECT_FALSE(scheme.supported()) << scheme.bits << " bits in " << scheme.block;
  }
}

TEST(CodedRow, ExpandsEachGroupWithItsOwnFactors) {
  // The first block has a scale of 0.5 and a min of 3; the second, -2 and 5.
  const auto expanded = [](const Scheme& scheme) {
    CodedRow row(scheme, 2 * scheme.block);
    std::ranges::fill(row.codes, 9);
    convert(std::array{0.5F, -2.0F}.data(), DType::kF32, row.scales.data(), scheme.scale_type, 2);
    if (scheme.affine) {
      convert(std::array{3.0F, 5.0F}.data(), DType::kF32, row.mins.data(), scheme.scale_type, 2);
    }
    for (int i = 0; i < std::ssize(row.group_scales); ++i) {
      row.group_scales[i] = static_cast<std::int8_t>(i + 1);
      if (scheme.affine) row.group_mins[i] = static_cast<std::int8_t>(20 - i);
    }
    std::vector<float> weights(row.codes.size());
    row.expand(weights.data());
    return std::array{weights.front(), weights[scheme.block - 1], weights.back()};
  };
  EXPECT_THAT(expanded(symmetric_scheme(4)), ElementsAre(0.5, 0.5, -2));
  EXPECT_THAT(expanded(affine_scheme(4, 64, DType::kBF16)), ElementsAre(7.5, 7.5, -13));
  EXPECT_THAT(expanded(grouped_scheme(5)), ElementsAre(4.5 + 60, 36 + 39, -288 + 25));
  EXPECT_THAT(expanded(grouped_scheme(6)), ElementsAre(-11.5, -184, 1472));
}

class Quantiser : public testing::TestWithParam<int> {
 protected:
  // About normally distributed.
  static std::vector<float> bell(int count, float size) {
    std::vector<float> weights(count);
    for (int i = 0; i < count; ++i) {
      for (int draw = 0; draw < 12; ++draw) weights[i] += size * (random_unit(draw, i) - 0.5F);
    }
    return weights;
  }

  std::vector<float> rounded(const std::vector<float>& weights) const {
    const int cols = static_cast<int>(weights.size());
    const auto coded =
        make_quantiser({DType::kF32, 1, cols, std::as_bytes(std::span(weights)).data()}, bits);
    return row_of(Matrix::of(*coded, 1, cols), 0);
  }

  const int bits = GetParam();
  const float zero = static_cast<float>(symmetric_scheme(bits).zero());
};

TEST_P(Quantiser, StaysWithinItsErrorBounds) {
  for (const float size : {0.02F, 1.0F, 3000.0F}) {
    const std::vector<float> weights = bell(32 * 400, size);
    const std::vector<float> result = rounded(weights);
    double squares = 0;
    for (std::size_t at = 0; at < weights.size(); ++at) {
      float peak = 0;
      for (const float weight : std::span(weights).subspan(at / 32 * 32, 32)) {
        peak = std::max(peak, std::abs(weight));
      }
      // Half a step, but for a weight that the grid's shorter side, or a narrowed grid, cuts off.
      const float steps = bits == 4 ? 2 : std::abs(weights[at]) > 0.99 * peak ? 1.1F : 0.51F;
      ASSERT_NEAR(result[at], weights[at], steps * peak / zero) << at;
      squares += std::pow((result[at] - weights[at]) / size, 2);
    }
    // Rounding to the nearest step of peak / zero gives 0.0054 and 0.086.
    EXPECT_LT(std::sqrt(squares / static_cast<double>(weights.size())), bits == 8 ? 0.0056 : 0.085);
  }
}

TEST_P(Quantiser, KeepsWeightsThatLieOnItsGrid) {
  std::vector<float> weights(32);
  for (int i = 0; i < 32; ++i) weights[i] = (zero - static_cast<float>(i % 16)) / 64;
  EXPECT_EQ(rounded(weights), weights);
}

TEST_P(Quantiser, BlocksOfZerosOrNextToNothingBecomeZeros) {
  for (const float size : {0.0F, 1e-42F, 1e-25F, 1e-12F}) {
    EXPECT_THAT(rounded(bell(64, size)), Each(0.0F)) << size;
  }
}

TEST_P(Quantiser, WhatItCannotHoldSpoilsItsBlockAndNoOther) {
  const std::vector<float> clean = rounded(bell(64, 1));
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY, 1e8F, -1e30F}) {
    for (const int at : {0, 13, 31}) {
      std::vector<float> weights = bell(64, 1);
      weights[at] = bad;
      const std::vector<float> result = rounded(weights);
      EXPECT_FALSE(std::isfinite(result[at])) << bad << " at " << at;
      EXPECT_TRUE(std::equal(result.begin() + 32, result.end(), clean.begin() + 32));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Bits, Quantiser, testing::Values(4, 8));

TEST(WeightsOption, LeavesWhatIsNoWholeNumberOfBlocksWide) {
  const std::filesystem::path folder = fixture("families/llama3");  // 96 and 200 wide
  const auto model = load_model(folder, read_config(folder), {.bits = 4, .random = true});
  EXPECT_EQ(model->layers[0].mlp.up.type_name(), "q4");
  EXPECT_EQ(model->layers[0].mlp.down.quantised, nullptr);
  EXPECT_EQ(model->head.type_name(), "q8");
}

// Every matrix is 32 by 32, and its row r holds r * 0x11 + r at 8 bits, or r * 1 + r at 4.
std::shared_ptr<const Model> load_stored(int bits, const WeightOptions& options) {
  StoredTensors tensors;
  for (const std::string name :
       {"embed_tokens", "layers.0.self_attn.q_proj", "layers.0.self_attn.k_proj",
        "layers.0.self_attn.v_proj", "layers.0.self_attn.o_proj", "layers.0.mlp.gate_proj",
        "layers.0.mlp.up_proj", "layers.0.mlp.down_proj"}) {
    tensors["model." + name + ".weight"] = {fmt::format("32,{}", bits),
                                            std::string(std::size_t{128} * bits, '\x11'), "U32"};
    tensors["model." + name + ".scales"] = counting("32,1", 32);
    tensors["model." + name + ".biases"] = counting("32,1", 32);
  }
  for (const std::string name :
       {"layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"}) {
    tensors["model." + name + ".weight"] = counting("32", 32);
  }
  const TempDir dir;
  dir.write("model.safetensors", SafetensorsFile(tensors).bytes());
  dir.write("config.json", R"({"model_type": "llama", "vocab_size": 32, "hidden_size": 32,
      "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1,
      "tie_word_embeddings": true, "quantization": {"bits": 4, "group_size": 32}})");
  return load_model(dir.path(), read_config(dir.path()), options);
}

TEST(WeightsOption, RoundsAStoredQuantisationOnlyToFewerBits) {
  for (const auto& [stored, asked] : {std::pair{4, 0}, {4, 4}, {4, 8}, {8, 8}}) {
    const auto model = load_stored(stored, {.bits = asked});
    EXPECT_EQ(model->type_name(), fmt::format("mlx{}", stored));
    EXPECT_TRUE(model->quantisers.empty() && model->converted.empty());
  }
  const auto narrowed = load_stored(8, {.bits = 4});
  EXPECT_EQ(narrowed->type_name(), "q4");
  EXPECT_EQ(narrowed->head.type_name(), "mlx8");
  EXPECT_THAT(row_of(narrowed->layers[0].mlp.down, 2), Each(testing::FloatNear(36, 0.05F)));
}

TEST(WeightsOption, APlainTypeExpandsAQuantisedModel) {
  const auto model = load_stored(4, {.type = DType::kF16});  // which is the scales' type too
  EXPECT_EQ(model->type_name(), "f16");
  EXPECT_EQ(model->head.quantised, nullptr);
  EXPECT_EQ(model->head.bytes(), 2 * 32 * 32);
  EXPECT_THAT(row_of(model->layers[0].mlp.gate, 31), Each(62.0F));
}

}  // namespace
}  // namespace pd::test

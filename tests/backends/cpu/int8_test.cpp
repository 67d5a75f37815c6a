// Products with quantised weights.

#include <algorithm>
#include <array>
#include <memory>

#include "backends/cpu/kernel_checks.h"
#include "base/buffer.h"
#include "support/quantised_models.h"

namespace pd::cpu {
namespace {

constexpr int kSetPanels = 12;  // the most that any kernel multiplies at once

// Against the weights as they decode, times the inputs as the kernel rounded them.
void check_int8(const Quantised& coded, int rows, int cols, const std::vector<float>& input) {
  const Kernels& kernels = CpuKernels::GetParam();
  const Scheme& scheme = coded.scheme();
  const Matrix matrix = Matrix::of(coded, rows, cols);
  const int tokens = static_cast<int>(input.size()) / cols;
  const Buffer panels(ceil_div(rows, kernels.lanes) * panel_bytes(matrix, kernels.lanes));
  pack_panels(matrix, {0, rows}, kernels.lanes, panels.data());

  std::vector<Int8Chunk> chunks(2 * input.size() / kChunk);
  std::vector<double> rounded(input.size());
  for (int token = 0; token < tokens; ++token) {
    const Int8Slots slots(chunks.data(), tokens, cols, token);
    kernels.round_inputs(&input[token * cols], cols, centre_of(scheme), slots);
    for (int col = 0; col < cols; ++col) {
      const Int8Chunk* chunk = slots.first + col / kChunk * slots.stride;
      const auto value = [&](const Int8Chunk& part) {
        return static_cast<double>(part.scale) * part.values[col % kChunk];
      };
      const int at = token * cols + col;
      rounded[at] = value(*chunk) + (chunk->has_rest() ? value(chunk[slots.rest_offset]) : 0);
      ASSERT_NEAR(rounded[at], input[at], 0.501 / 127);
    }
  }

  const int stride = rows + 3;
  std::vector<float> out = random_numbers(3, tokens * stride);
  std::vector<double> expected(out.begin(), out.end());
  const bool accumulate = tokens % 2 == 1;
  std::vector<float> weights(cols);
  for (int row = 0; row < rows; ++row) {
    matrix.read_row(row, weights.data());
    for (int token = 0; token < tokens; ++token) {
      double& sum = expected[token * stride + row];
      if (!accumulate) sum = 0;
      for (int i = 0; i < cols; ++i) sum += weights[i] * rounded[token * cols + i];
    }
  }
  std::vector<float> unit_out = out;
  std::vector<float> alone = out;
  Int8Product product = {
      scheme,        cols,   panels.data(), panel_bytes(matrix, kernels.lanes), {0, rows},
      chunks.data(), tokens, out.data(),    static_cast<std::size_t>(stride),   accumulate};
  SCOPED_TRACE(testing::Message() << coded.name() << ", " << rows << " by " << cols << ", "
                                  << tokens << " tokens");
  kernels.multiply_int8(product);
  EXPECT_TRUE(close(out, expected));
  if (kernels.matrix && tokens >= kMatrixTokens) {
    product.out = unit_out.data();
    kernels.matrix->multiply_int8(product);
    EXPECT_EQ(unit_out, out);
  }

  product.tokens = 1;
  for (int token = 0; token < tokens; ++token) {
    kernels.round_inputs(&input[token * cols], cols, centre_of(scheme),
                         Int8Slots(chunks.data(), 1, cols, 0));
    product.out = &alone[token * stride];
    kernels.multiply_int8(product);
  }
  EXPECT_EQ(out, alone);
}

TEST_P(CpuKernels, Int8TakesEverySchemeAndSize) {
  const int lanes = GetParam().lanes;
  for (const Scheme& scheme : test::sample_schemes()) {
    const int cols = 3 * scheme.block;
    for (const auto [rows, tokens] : {std::pair(1, 1),
                                      {(2 * kStreams + 1) * lanes - 1, 1},
                                      {kStreams * lanes - 1, 1},
                                      {lanes + 1, 2},
                                      {3, kInt8Tile + 1},
                                      {lanes + 1, kMatrixTokens},
                                      {(2 * kSetPanels + 5) * lanes + 1, 9},
                                      {2 * lanes + 1, 4 * kInt8Tile + 17}}) {
      check_int8(*test::random_quantised(scheme, rows, cols, 0.1F, 1), rows, cols,
                 random_numbers(2, tokens * cols));
    }
    const int rows = kSetPanels * lanes - 1;
    check_int8(*test::random_quantised(scheme, rows, scheme.block, 0.1F, 1), rows, scheme.block,
               random_numbers(2, (8 * kInt8Tile + 3) * scheme.block));
  }
}

// check_int8 asks the same precision of these inputs as of those without an outlier.
TEST_P(CpuKernels, AnOutlierCostsItsNeighboursNoPrecision) {
  constexpr int kCols = 256;
  for (const Scheme& scheme : test::sample_schemes()) {
    const int rows = kSetPanels * GetParam().lanes + 1;
    for (const int tokens : {1, kInt8Tile + 2}) {
      std::vector<float> input = random_numbers(2, tokens * kCols);
      for (int token = 0; token < tokens; token += 3) input[token * kCols + 7 * token] = -20;
      check_int8(*test::random_quantised(scheme, rows, kCols, 0.1F, 1), rows, kCols, input);
    }
  }
}

// The lowest values in even rows, and the highest in odd ones.
class ExtremeCodes : public Quantised {
 public:
  explicit ExtremeCodes(std::unique_ptr<Quantised> factors)
      : Quantised(factors->scheme(), factors->name()), factors_(std::move(factors)) {}

  void decode(int row, CodedRow& out) const override {
    factors_->decode(row, out);
    const float sign = row % 2 == 0 ? -1 : 1;
    int extreme = 0;
    for (int code = 0; code < 1 << scheme().bits; ++code) {
      if (sign * scheme().value(code) > sign * scheme().value(extreme)) extreme = code;
    }
    std::ranges::fill(out.codes, extreme);
  }

 private:
  std::unique_ptr<Quantised> factors_;
};

TEST_P(CpuKernels, Int8SumsNeverOverflow) {
  for (const Scheme& scheme : test::sample_schemes()) {
    const int rows = kSetPanels * GetParam().lanes + 2;
    const ExtremeCodes coded(test::random_quantised(scheme, rows, scheme.block, 0.1F, 1));
    for (const auto [even, odd] :
         {std::pair(1.0F, 1.0F), {-1.0F, -1.0F}, {1.0F, -1.0F}, {0.0F, 0.0F}}) {
      for (const int tokens : {1, kMatrixTokens}) {
        std::vector<float> input(tokens * scheme.block, even);
        for (std::size_t i = 1; i < input.size(); i += 2) input[i] = odd;
        check_int8(coded, rows, scheme.block, input);
      }
    }
  }
}

TEST_P(CpuKernels, RoundingKeepsANaN) {
  for (const float bad : {NAN, -NAN, INFINITY}) {
    std::vector<float> input = random_numbers(1, kChunk);
    input[13] = bad;
    std::array<Int8Chunk, 2> chunks;
    GetParam().round_inputs(input.data(), kChunk, 8, {chunks.data(), 1, kChunk, 0});
    EXPECT_FALSE(std::isfinite(chunks[0].scale));
  }
}

}  // namespace
}  // namespace pd::cpu

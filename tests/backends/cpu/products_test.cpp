// Products with plain weights.

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/kernel_checks.h"
#include "base/buffer.h"

namespace pd::cpu {
namespace {

enum class Way { kStream, kTiles, kMatrixUnit };

// Takes `product` with its inputs as [tokens][cols].
void run_product(Way way, Product product) {
  const Kernels& kernels = CpuKernels::GetParam();
  if (way == Way::kStream) return kernels.stream(product);
  const int tokens = product.tokens;
  const int cols = product.weight.cols;
  const int padded = round_up(tokens, kernels.tile_tokens);
  const bool unit = way == Way::kMatrixUnit;
  const int depth = round_up(cols, unit ? kMatrixStep : kProductStep);
  const Buffer packed(sizeof(float) * padded * depth);
  for (int first = 0; first < tokens; first += kernels.tile_tokens) {
    const float* input = product.input + first * cols;
    const int count = std::min(kernels.tile_tokens, tokens - first);
    float* tile = packed.as<float>() + first * depth;
    unit ? kernels.matrix->pack(input, count, cols, MatrixKernels::tile_width(tokens), tile)
         : kernels.pack(input, count, cols, tile);
  }
  product.input = packed.as<float>();
  const Buffer scratch(sizeof(float) * (unit ? MatrixKernels::scratch_floats(tokens)
                                             : kPanelFloats + kProductRows * padded));
  std::fill_n(scratch.data(), scratch.size(), std::byte{0xFF});  // NaNs
  const auto run = !unit                    ? kernels.multiply
                   : tokens < kMatrixTokens ? kernels.matrix->stream
                                            : kernels.matrix->multiply;
  run(product, scratch.as<float>());
}

// The weights start at an odd address, and the rows on either side must stay as they were. Each
// token must also get, in every bit, what it gets when it is streamed alone.
void check_product(Way way, DType type, int rows, int cols, int tokens) {
  const int stride = rows + 3;
  const std::vector<float> weights = random_numbers(1, stride * cols, type);
  std::vector<std::byte> stored(1 + weights.size() * size_of(type));
  convert(weights.data(), DType::kF32, &stored[1], type, weights.size());
  const std::vector<float> input = random_numbers(2, tokens * cols);

  for (const bool accumulate : {false, true}) {
    SCOPED_TRACE(testing::Message() << name_of(type) << ", " << rows << " by " << cols << ", "
                                    << tokens << " tokens, accumulate " << accumulate);
    std::vector<float> out = random_numbers(3, tokens * stride);
    std::vector<float> alone = out;
    std::vector<double> expected(out.begin(), out.end());
    for (int token = 0; token < tokens; ++token) {
      for (int row = 1; row <= rows; ++row) {
        double& sum = expected[token * stride + row];
        if (!accumulate) sum = 0;
        for (int i = 0; i < cols; ++i) sum += weights[row * cols + i] * input[token * cols + i];
      }
    }
    Product product = {.weight = {type, stride, cols, &stored[1]},
                       .rows = {1, rows + 1},
                       .input = input.data(),
                       .tokens = tokens,
                       .out = out.data(),
                       .out_stride = static_cast<std::size_t>(stride),
                       .accumulate = accumulate};
    run_product(way, product);
    EXPECT_TRUE(close(out, expected));

    product.tokens = 1;
    for (int token = 0; token < tokens; ++token) {
      product.input = &input[token * cols];
      product.out = &alone[token * stride];
      run_product(way == Way::kMatrixUnit ? way : Way::kStream, product);
    }
    EXPECT_EQ(out, alone);
  }
}

TEST_P(CpuKernels, StreamTakesAnySize) {
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const int rows : {1, 3, 4, 13, 19}) {
      for (const int cols : {1, 3, 8, 17, 64, 259}) {
        for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 13, 24}) {
          check_product(Way::kStream, type, rows, cols, tokens);
        }
      }
    }
    check_product(Way::kStream, type, 5, kProductDepth + 5, 7);
  }
}

TEST_P(CpuKernels, MultiplyTakesAnySize) {
  const int tile = GetParam().tile_tokens;
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const int rows : {1, 7, 25, kProductRows}) {
      for (const int cols : {1, 19, 2 * kProductStep + 5}) {
        for (const int tokens : {1, tile, tile + 3})
          check_product(Way::kTiles, type, rows, cols, tokens);
      }
    }
    for (const int cols : {kProductDepth, 2 * kProductDepth + 5})
      check_product(Way::kTiles, type, kPanelRows + 1, cols, tile + 1);
  }
}

TEST_P(CpuKernels, TheMatrixUnitTakesAnySize) {
  if (!GetParam().matrix) GTEST_SKIP() << "these kernels use no matrix unit";
  for (const DType type : {DType::kF16, DType::kBF16}) {
    for (const int tokens : {2, 3, 7, 16, kMatrixTokens, kMatrixStep, 2 * kMatrixStep + 3}) {
      check_product(Way::kMatrixUnit, type, kMatrixRows + 1, 40, tokens);
      for (const int rows : {1, 17, 2 * kMatrixStep + 5}) {
        for (const int cols : {1, 19, kMatrixStep, kMatrixDepth + 5})
          check_product(Way::kMatrixUnit, type, rows, cols, tokens);
      }
    }
  }
}

TEST_P(CpuKernels, TheMatrixUnitKeepsANaN) {
  if (!GetParam().matrix) GTEST_SKIP() << "these kernels use no matrix unit";
  const std::array<std::uint16_t, 2> weights = {0x3C00, 0x7C01};  // 1 and a NaN, in f16
  // Rounding the last would carry into its sign.
  for (const float bad : {NAN, INFINITY, std::bit_cast<float>(0x7FFFFFFF)}) {
    for (const int tokens : {4, kMatrixTokens}) {
      std::vector<float> input(tokens, 0.5F);
      input[3] = bad;
      std::vector<float> out(2 * tokens);
      const Matrix weight = {DType::kF16, 2, 1, reinterpret_cast<const std::byte*>(weights.data())};
      run_product(Way::kMatrixUnit, {weight, {0, 2}, input.data(), tokens, out.data(), 2});
      for (int token = 0; token < tokens; ++token) {
        EXPECT_TRUE(token == 3 ? !std::isfinite(out[2 * token]) : out[2 * token] == 0.5F) << token;
        EXPECT_TRUE(std::isnan(out[2 * token + 1])) << token;
      }
    }
  }
}

}  // namespace
}  // namespace pd::cpu

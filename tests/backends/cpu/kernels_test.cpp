// Each kernel of each instruction set against a plain loop in double precision, at sizes on either
// side of every vector, tile and page. A token must also get the same bits alone as among others.

#include "backends/cpu/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "backends/cpu/kv_layout.h"
#include "base/buffer.h"
#include "base/random.h"
#include "support/quantised_models.h"
#include "support/specs.h"

namespace pd::cpu {

void PrintTo(const Kernels& kernels, std::ostream* out) { *out << kernels.name; }

namespace {

// Far above fp32's rounding of a sum whose terms are of size 1, far below one term of it.
constexpr double kTolerance = 2e-4;

constexpr int kSetPanels = 12;  // the most that any kernel multiplies at once

// Between -1 and 1, and exact in `type`.
std::vector<float> random_numbers(std::uint64_t seed, std::size_t count, DType type = DType::kF32) {
  std::vector<float> numbers(count);
  for (std::size_t i = 0; i < count; ++i) numbers[i] = 2 * random_unit(seed, i) - 1;
  std::vector<std::byte> stored(count * size_of(type));
  convert(numbers.data(), DType::kF32, stored.data(), type, count);
  convert(stored.data(), type, numbers.data(), DType::kF32, count);
  return numbers;
}

testing::AssertionResult close(const std::vector<float>& actual,
                               const std::vector<double>& expected) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= kTolerance)) {
      return testing::AssertionFailure() << i << ": " << actual[i] << " is not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

enum class Way { kStream, kTiles, kMatrixUnit };

class CpuKernels : public testing::TestWithParam<Kernels> {
 protected:
  // Takes `product` with its inputs as [tokens][cols].
  static void run_product(Way way, Product product) {
    const Kernels& kernels = GetParam();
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
  static void check_product(Way way, DType type, int rows, int cols, int tokens) {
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

  // Against the weights as they decode, times the inputs as the kernel rounded them.
  static void check_int8(const Quantised& coded, int rows, int cols,
                         const std::vector<float>& input) {
    const Kernels& kernels = GetParam();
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
    SCOPED_TRACE(testing::Message()
                 << coded.name() << ", " << rows << " by " << cols << ", " << tokens << " tokens");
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

  // With a `latent`, so many numbers of a key are also its value.
  static void check_attention(int head_dim, int heads, Range positions, int window,
                              bool with_sinks = false, int latent = 0) {
    ModelSpec spec = test::plain_spec({.layers = 1, .kv_heads = 1, .head_dim = head_dim});
    if (latent > 0) {
      spec.layers[0].mixer = LatentAttentionSpec{.latent = latent, .rope_dim = head_dim - latent};
    }
    const KvLayout layout(spec);
    const std::vector<float> keys = random_numbers(4, positions.end * head_dim, DType::kF16);
    const std::vector<float> values =
        latent > 0 ? keys : random_numbers(5, keys.size(), DType::kF16);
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
                           .latent = latent};
    SCOPED_TRACE(testing::Message() << heads << " heads of " << head_dim << " from position "
                                    << positions.begin << ", window " << window);
    GetParam().attend(all, scratch.as<float>());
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
      GetParam().attend(one, scratch.as<float>());
    }
    EXPECT_EQ(out, alone);
  }
};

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

TEST_P(CpuKernels, RmsNormTakesAnySize) {
  for (const int size : {1, 3, 4, 17, 83, 576}) {
    std::vector<float> x = random_numbers(7, size + 1);
    const std::vector<float> weight = random_numbers(8, size);
    std::vector<double> expected(x.begin(), x.end());
    double squares = 0;
    for (int i = 0; i < size; ++i) squares += x[i] * x[i];
    for (int i = 0; i < size; ++i) expected[i] *= weight[i] / std::sqrt(squares / size + 0.01);
    GetParam().rms_norm(x.data(), weight.data(), size, 0.01F, x.data());
    EXPECT_TRUE(close(x, expected)) << size;
  }
}

TEST_P(CpuKernels, RotateTurnsHalfSplitPairs) {
  for (const int half : {1, 5, 16, 40, 67}) {
    std::vector<float> head = random_numbers(9, 2 * half + 1);
    const std::vector<float> angles = random_numbers(10, 2 * half);
    std::vector<double> expected(head.begin(), head.end());
    for (int i = 0; i < half; ++i) {
      expected[i] = head[i] * angles[i] - head[half + i] * angles[half + i];
      expected[half + i] = head[half + i] * angles[i] + head[i] * angles[half + i];
    }
    GetParam().rotate(head.data(), angles.data(), 2 * half);
    EXPECT_TRUE(close(head, expected)) << half;
  }
}

// Holds kernel(x, y, size), which writes to x, to formula(x, y), for small and large numbers.
void check_each_number(const std::function<void(float*, const float*, int)>& kernel,
                       const std::function<double(double, double)>& formula) {
  for (const int size : {1, 3, 4, 17, 133}) {
    for (const auto& [x_scale, y_scale] : {std::pair(4.0F, 1.0F), {150.0F, 1.0F}, {4.0F, 12.0F}}) {
      std::vector<float> x = random_numbers(11, size + 1);
      std::vector<float> y = random_numbers(12, size);
      for (float& value : x) value *= x_scale;
      for (float& value : y) value *= y_scale;
      std::vector<double> expected(x.begin(), x.end());
      for (int i = 0; i < size; ++i) expected[i] = formula(x[i], y[i]);
      kernel(x.data(), y.data(), size);
      EXPECT_TRUE(close(x, expected)) << size << " numbers up to " << x_scale << ", " << y_scale;
    }
  }
  for (auto [x, y] : {std::pair(NAN, 1.0F), {1.0F, NAN}}) {
    const bool expected = std::isnan(formula(x, y));
    kernel(&x, &y, 1);
    EXPECT_EQ(std::isnan(x), expected);
  }
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

TEST_P(CpuKernels, ActivationsSurviveLargeGatesAndKeepANaN) {
  const auto kernel = [](Activation kind) { return std::bind_front(GetParam().activate, kind); };
  check_each_number(kernel(Activation::kSilu),
                    [](double g, double u) { return u * g * sigmoid(g); });
  check_each_number(kernel(Activation::kGelu), [](double g, double u) {
    return u * g * (1 + std::tanh(std::sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))) / 2;
  });
  check_each_number(kernel(Activation::kClampedSilu), [](double g, double u) {
    return (std::clamp(u, -7.0, 7.0) + 1) * std::min(g, 7.0) * sigmoid(1.702 * std::min(g, 7.0));
  });
  check_each_number(kernel(Activation::kSquaredRelu),
                    [](double, double u) { return u < 0 ? 0 : u * u; });
}

TEST_P(CpuKernels, GatesCapsAndSumsTakeAnySize) {
  check_each_number(GetParam().gate_by_sigmoid, [](double x, double y) { return x * sigmoid(y); });
  check_each_number([](float* x, const float*, int size) { GetParam().soft_cap(x, 30, size); },
                    [](double x, double) { return 30 * std::tanh(x / 30); });
  check_each_number(
      [](float* x, const float* y, int size) { GetParam().add_scaled(x, y, 3, size); },
      [](double x, double y) { return x + 3 * y; });
}

// A recurrent kernel's state, and the inputs that its results replace.
template <class Number>
struct Recurring {
  std::vector<Number> state, values;
};

// run(numbers, tokens) must give what is expected, and the same bits however the tokens are cut.
void check_in_steps(const Recurring<float>& start, int tokens, const Recurring<double>& expected,
                    const std::function<void(Recurring<float>&, Range)>& run) {
  Recurring<float> whole = start;
  run(whole, {0, tokens});
  EXPECT_TRUE(close(whole.values, expected.values));
  EXPECT_TRUE(close(whole.state, expected.state));
  for (const int step : {1, 2, 5}) {
    Recurring<float> cut = start;
    for (int at = 0; at < tokens; at += step) run(cut, {at, std::min(at + step, tokens)});
    EXPECT_EQ(cut.values, whole.values) << "steps of " << step;
    EXPECT_EQ(cut.state, whole.state) << "steps of " << step;
  }
}

Recurring<double> widened(const Recurring<float>& numbers) {
  return {{numbers.state.begin(), numbers.state.end()},
          {numbers.values.begin(), numbers.values.end()}};
}

// The channels past `size` must stay as they were.
void check_convolution(const Kernels& kernels, int taps, int size, bool gated) {
  SCOPED_TRACE(testing::Message() << taps << " taps, " << size << " channels, gated " << gated);
  constexpr int kTokens = 11;
  const ConvSpec spec = {size + 3, taps};
  const std::size_t stride = size + 1;
  const std::vector<float> weights = random_numbers(14, taps * spec.channels);
  const std::vector<float> bias = random_numbers(15, size);
  const std::vector<float> factors = random_numbers(16, kTokens * stride);
  const std::vector<float> gates = random_numbers(17, kTokens * stride);
  const Recurring<float> start = {random_numbers(18, spec.state_size()),
                                  random_numbers(19, kTokens * stride)};
  Recurring<double> expected = widened(start);
  for (int channel = 0; channel < size; ++channel) {
    std::vector<double> inputs(taps - 1);
    for (int j = 0; j < taps - 1; ++j) inputs[j] = start.state[j * spec.channels + channel];
    for (int token = 0; token < kTokens; ++token) {
      const std::size_t at = token * stride + channel;
      inputs.push_back(start.values[at] * (gated ? factors[at] : 1));
      double sum = bias[channel];
      for (int j = 0; j < taps; ++j)
        sum += weights[j * spec.channels + channel] * inputs[token + j];
      expected.values[at] = sum * (gated ? gates[at] : sigmoid(sum));
    }
    for (int j = 0; j < taps - 1; ++j)
      expected.state[j * spec.channels + channel] = inputs[kTokens + j];
  }
  check_in_steps(start, kTokens, expected, [&](Recurring<float>& numbers, Range tokens) {
    const std::size_t at = tokens.begin * stride;
    kernels.convolve({spec, size, weights.data(), bias.data(), numbers.state.data(), tokens.size(),
                      stride, &numbers.values[at], gated ? &factors[at] : nullptr,
                      gated ? &gates[at] : nullptr});
  });
}

TEST_P(CpuKernels, ConvolutionTakesAnySizeInAnySteps) {
  for (const int taps : {2, 3, 4, ConvSpec::kMaxTaps}) {
    for (const int size : {1, 16, 37}) {
      for (const bool gated : {false, true}) check_convolution(GetParam(), taps, size, gated);
    }
  }
}

void check_recurrence(const Kernels& kernels, bool delta, int key_dim, int value_dim) {
  SCOPED_TRACE(testing::Message() << key_dim << " by " << value_dim << ", delta " << delta);
  constexpr int kTokens = 9;
  const std::size_t key_stride = key_dim + 2;
  const std::size_t value_stride = value_dim + 1;
  const float skip = delta ? 0 : 0.7F;
  const std::vector<float> queries = random_numbers(20, kTokens * key_stride);
  std::vector<float> keys = random_numbers(21, queries.size());
  for (float& key : keys) key /= std::sqrt(static_cast<float>(key_dim));
  std::vector<float> decays = random_numbers(22, kTokens);
  for (float& decay : decays) decay = 0.75F + decay / 4;
  decays[kTokens / 2] = 0;
  const std::vector<float> strengths = random_numbers(23, kTokens);
  const Recurring<float> start = {random_numbers(24, key_dim * value_dim + 1),
                                  random_numbers(25, kTokens * value_stride)};
  Recurring<double> expected = widened(start);
  for (int token = 0; token < kTokens; ++token) {
    const float* key = &keys[token * key_stride];
    for (int col = 0; col < value_dim; ++col) {
      double* column = &expected.state[col];
      double& value = expected.values[token * value_stride + col];
      double news = value;
      for (int i = 0; i < key_dim; ++i) {
        column[i * value_dim] *= decays[token];
        if (delta) news -= key[i] * column[i * value_dim];
      }
      value *= skip;
      for (int i = 0; i < key_dim; ++i) {
        column[i * value_dim] += key[i] * strengths[token] * news;
        value += queries[token * key_stride + i] * column[i * value_dim];
      }
    }
  }
  check_in_steps(start, kTokens, expected, [&](Recurring<float>& numbers, Range tokens) {
    const int at = tokens.begin;
    kernels.recur({delta, skip, key_dim, value_dim, numbers.state.data(), tokens.size(),
                   &decays[at], &strengths[at], &queries[at * key_stride], &keys[at * key_stride],
                   key_stride, &numbers.values[at * value_stride], value_stride});
  });
}

TEST_P(CpuKernels, RecurrenceTakesAnySizeInAnySteps) {
  for (const int key_dim : {1, 18, LinearAttentionSpec::kMaxDim}) {
    for (const int value_dim : {1, 22, 64, 83}) {
      for (const bool delta : {false, true})
        check_recurrence(GetParam(), delta, key_dim, value_dim);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels, testing::ValuesIn(supported_kernels()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace pd::cpu

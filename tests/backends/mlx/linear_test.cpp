#include "backends/mlx/module/linear.h"

#include <gtest/gtest.h>
#include <mlx/backend/metal/metal.h>
#include <mlx/memory.h>
#include <mlx/random.h>
#include <mlx/transforms.h>

#include "backends/mlx/module/block_dot.h"
#include "model/encodings/codebooks.h"
#include "support/quantised_models.h"

namespace pd::mlx {
namespace {

constexpr int kRows = 128;
constexpr int kCols = 1024;

// What Metal does with block_dot.h.
template <int kBits>
float block_product_of(const Blocks::Arrays& w, const float* x, int cols, long top, int row,
                       int height) {
  const int place = row % pd_metal::kRowsAtOnce;
  float sum = 0;
  for (int lane = 0; lane < pd_metal::kLanes; ++lane) {
    sum += pd_metal::lane_sums<kBits>(w.codes.data<std::uint16_t>(), w.groups.data<std::int8_t>(),
                                      w.blocks.data<mx::float16_t>(), x, cols, top + row - place,
                                      top + height - 1, lane)
               .of[place];
  }
  return sum;
}

mx::array block_product_on_host(const Blocks::Arrays& w, int bits, const mx::array& x,
                                const mx::array& experts, int height) {
  constexpr std::array kEach = {block_product_of<2>, block_product_of<3>, block_product_of<4>,
                                block_product_of<5>, block_product_of<6>};
  mx::eval(w.codes, w.groups, w.blocks, x);
  const int cols = x.shape(1);
  mx::array y = allocate({x.shape(0), height}, DType::kF32);
  for (int token = 0; token < x.shape(0); ++token) {
    const int expert = mx::take(experts, token).item<int>();
    for (int row = 0; row < height; ++row) {
      y.data<float>()[token * height + row] =
          kEach.at(bits - 2)(w, x.data<float>() + token * cols, cols, expert * height, row, height);
    }
  }
  return y;
}

// With and without our kernel for K types. Where there is no Metal, the host stands in for it.
class MlxLinear : public testing::TestWithParam<bool> {
 protected:
  MlxLinear() {
    if (!GetParam()) Blocks::product() = {};
    if (GetParam() && !mx::metal::is_available()) Blocks::product() = block_product_on_host;
  }
  ~MlxLinear() override { Blocks::product() = own_product; }

  Matrix matrix(const Scheme& scheme, float deviation = 0.05F) {
    coded = test::random_quantised(scheme, kRows, kCols, deviation, 1);
    return Matrix::of(*coded, kRows, kCols);
  }

  std::unique_ptr<Quantised> coded;
  ThreadPool pool{2};
  Blocks::Product own_product = Blocks::product();
};

INSTANTIATE_TEST_SUITE_P(BlockKernel, MlxLinear, testing::Bool());

TEST(MlxBlocks, TheCheckAtTheStartTellsARightKernelFromAWrongOne) {
  EXPECT_TRUE(Blocks::is_right(block_product_on_host));
  EXPECT_FALSE(Blocks::is_right([](const Blocks::Arrays& w, int bits, const mx::array& x,
                                   const mx::array& experts, int height) {
    return block_product_on_host(w, bits, x, bits == 5 ? mx::zeros_like(experts) : experts, height);
  }));
}

// The tiny weights have factors that f16 would round.
TEST_P(MlxLinear, HoldsExactlyTheStoredWeights) {
  for (const Scheme& scheme : test::sample_schemes()) {
    if (scheme.affine && scheme.scale_type == DType::kF32) continue;  // fusing would show
    for (const float deviation : {0.05F, 1e-5F}) {
      const Matrix stored = matrix(scheme, deviation);
      std::vector<float> expected(kCols);
      stored.read_row(kRows - 1, expected.data());
      for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
        mx::array row = Linear({stored}, type, pool).rows(mx::array({kRows - 1}));
        mx::eval(row);
        EXPECT_TRUE(std::equal(expected.begin(), expected.end(), row.data<float>()))
            << test::describe(scheme) << " as " << name_of(type) << " at " << deviation;
      }
    }
  }
}

TEST_P(MlxLinear, StaysPackedWithTheNarrowestExactFactors) {
  for (const auto& [scheme, bits_a_weight] : {std::pair{affine_scheme(4, 64, DType::kBF16), 4.5},
                                              {symmetric_scheme(4), 5},
                                              {symmetric_scheme(8), 9},
                                              {grouped_scheme(2), GetParam() ? 2.625 : 8},
                                              {grouped_scheme(3), GetParam() ? 3.5625 : 6},
                                              {grouped_scheme(4), GetParam() ? 4.625 : 6},
                                              {grouped_scheme(5), GetParam() ? 5.625 : 7},
                                              {grouped_scheme(6), GetParam() ? 6.5625 : 8},
                                              {table_scheme(4, 256, encodings::kIq4Book), 10},
                                              {table_scheme(4, 256, encodings::kIq3SBook), 6},
                                              {table_scheme(4, 256, encodings::kIq3XxsBook), 8},
                                              {table_scheme(3, 256, encodings::kIq2Book), 10},
                                              {table_scheme(3, 256, encodings::kIq1Book), 6},
                                              {fp4_scheme(FactorType::kE8M0), 4.28},
                                              {fp4_scheme(FactorType::kE4M3), 4.53},
                                              {fp8_scheme(128), 8.25}}) {
    const Matrix stored = matrix(scheme);
    mx::synchronize();
    mx::clear_cache();
    const std::size_t before = mx::get_active_memory();
    const Linear linear({stored, stored, stored, stored}, DType::kF16, pool);
    const std::size_t each = (mx::get_active_memory() - before) / 4;
    EXPECT_NEAR(8.0 * each / (kRows * kCols), bits_a_weight, 0.01) << test::describe(scheme);
    EXPECT_LE(each, Linear::most_bytes(stored, DType::kF16));
  }
}

// The largest difference, as a share of the largest expected number.
float relative_error(const mx::array& found, const mx::array& expected) {
  return (mx::max(mx::abs(found - expected)) / mx::max(mx::abs(expected))).item<float>();
}

mx::array read_matrix(const Matrix& matrix) {
  mx::array all = allocate({matrix.rows, matrix.cols}, DType::kF32);
  for (int row = 0; row < matrix.rows; ++row) {
    matrix.read_row(row, all.data<float>() + row * matrix.cols);
  }
  return all;
}

// Each expert has two matrices in the scheme, which make one product, and a plain one.
TEST_P(MlxLinear, EachRowMeetsOnlyItsOwnExpert) {
  constexpr int kExperts = 4;
  constexpr int kHeight = 8;
  constexpr int kWidth = 256;
  const mx::array noise =
      0.05F * mx::random::normal({kExperts, kHeight, kWidth}, mx::float32, mx::random::key(1));
  mx::eval(noise);
  for (const Scheme& scheme : test::sample_schemes()) {
    std::vector<std::unique_ptr<Quantised>> owners;
    std::vector<Matrix> matrices;
    for (int expert = 0; expert < kExperts; ++expert) {
      for (int i = 0; i < 2; ++i) {
        owners.push_back(test::random_quantised(scheme, kHeight, kWidth, 0.05F, owners.size()));
        matrices.push_back(Matrix::of(*owners.back(), kHeight, kWidth));
      }
      const std::byte* plain = noise.data<std::byte>() + expert * noise.nbytes() / kExperts;
      matrices.push_back({DType::kF32, kHeight, kWidth, plain});
    }
    std::vector<mx::array> expanded;
    std::ranges::transform(matrices, std::back_inserter(expanded), read_matrix);
    const mx::array weights = mx::reshape(mx::concatenate(expanded, 0), {kExperts, -1, kWidth});

    for (const auto& [type, limit] : {std::pair{DType::kF32, 1e-4F}, {DType::kF16, 2e-3F}}) {
      const Linear linear(matrices, type, pool, kExperts);
      for (const Picks& picks :
           {Picks{mx::array({3, 1}), kExperts}, Picks{mx::array({2, 0, 3, 2, 1}), kExperts},
            Picks{mx::array({0, 0, 1, 1, 1, 3, 3, 3, 3}), kExperts, true}}) {
        const mx::array x =
            mx::random::normal({picks.experts.shape(0), kWidth}, mx::float32, mx::random::key(2));
        const mx::array expected =
            mx::sum(mx::take(weights, picks.experts, 0) * mx::expand_dims(x, 1), 2);
        EXPECT_LT(relative_error(linear.multiply(x, &picks), expected), limit)
            << test::describe(scheme) << " as " << name_of(type) << ", " << x.shape(0) << " rows";
      }
    }
  }
}

TEST_P(MlxLinear, KTypesMultiplyAnyNumberOfTokens) {
  for (int bits = 2; bits <= 6; ++bits) {
    coded = test::random_quantised(grouped_scheme(bits), kRows - 1, 768, 0.05F, 1);
    const Matrix stored = Matrix::of(*coded, kRows - 1, 768);
    const Linear linear({stored}, DType::kF16, pool);
    for (const int count : {1, 8, 9}) {
      const mx::array x = mx::random::normal({count, stored.cols}, mx::float32, mx::random::key(1));
      const mx::array expected = mx::matmul(x, mx::transpose(read_matrix(stored)));
      EXPECT_LT(relative_error(linear(x), expected), 1e-4F) << bits << " bits, " << count;
    }
  }
}

TEST_P(MlxLinear, AnF16ProductCanTakeAndGiveNumbersBeyondF16) {
  const Matrix stored = matrix(symmetric_scheme(8));
  const Linear linear({stored}, DType::kF16, pool);
  ASSERT_EQ(linear.type(), mx::float16);
  for (const float size : {1.0F, 1e7F}) {
    const mx::array x = size * mx::random::normal({3, kCols}, mx::float32, mx::random::key(1));
    const mx::array expected = mx::matmul(x, mx::transpose(read_matrix(stored)));
    EXPECT_LT(relative_error(linear.unbounded(x), expected), 2e-3F) << size;
  }
}

}  // namespace
}  // namespace pd::mlx

#include "backends/mlx/module/linear.h"

#include <gtest/gtest.h>
#include <mlx/memory.h>
#include <mlx/random.h>
#include <mlx/transforms.h>

#include "model/encodings/codebooks.h"
#include "support/quantised_models.h"

namespace pd::mlx {
namespace {

constexpr int kRows = 128;
constexpr int kCols = 1024;

class MlxLinear : public testing::Test {
 protected:
  Matrix matrix(const Scheme& scheme, float deviation = 0.05F) {
    coded = test::random_quantised(scheme, kRows, kCols, deviation, 1);
    return Matrix::of(*coded, kRows, kCols);
  }

  std::unique_ptr<Quantised> coded;
  ThreadPool pool{2};
};

// The tiny weights have factors that f16 would round.
TEST_F(MlxLinear, HoldsExactlyTheStoredWeights) {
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

TEST_F(MlxLinear, StaysPackedWithTheNarrowestExactFactors) {
  for (const auto& [scheme, bits_a_weight] : {std::pair{affine_scheme(4, 64, DType::kBF16), 4.5},
                                              {symmetric_scheme(4), 5},
                                              {symmetric_scheme(8), 9},
                                              {grouped_scheme(4), 6},
                                              {grouped_scheme(6), 8},
                                              {grouped_scheme(3), 6},
                                              {grouped_scheme(2), 8},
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
TEST_F(MlxLinear, EachRowMeetsOnlyItsOwnExpert) {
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
            Picks{mx::array({0, 0, 1, 3, 3, 3}), kExperts, true}}) {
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

TEST_F(MlxLinear, AnF16ProductCanTakeAndGiveNumbersBeyondF16) {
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

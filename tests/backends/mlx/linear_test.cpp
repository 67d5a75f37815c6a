#include "backends/mlx/module/linear.h"

#include <gtest/gtest.h>
#include <mlx/memory.h>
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

}  // namespace
}  // namespace pd::mlx

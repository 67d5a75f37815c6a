// Products with weights that are held for a GPU, or that memory had no room to pack.

#include "backends/cpu/host_products.h"

#include "backends/cpu/kernel_checks.h"
#include "backends/cpu/projector.h"
#include "support/quantised_models.h"

namespace pd::cpu {
namespace {

TEST_P(CpuKernels, WeightsThatArePagedGiveTheSameBitsAsPackedOnes) {
  constexpr int kRows = 150;
  constexpr int kCols = 512;
  const auto coded = test::random_quantised(grouped_scheme(4), kRows, kCols, 1, 1);
  const Matrix matrix = Matrix::of(*coded, kRows, kCols);
  const std::array matrices = {&matrix};
  const auto host = cpu_products(std::string(GetParam().name))(matrices, 2);
  ThreadPool pool(3);
  Projector projector(GetParam(), pool, 0);
  for (const std::size_t tokens : {1, 5, 40}) {
    const std::vector<float> x = random_numbers(1, tokens * kCols);
    std::vector<float> packed(tokens * kRows);
    std::vector<float> paged(packed.size(), 1);
    host->multiply(matrices, x.data(), static_cast<int>(tokens), packed.data());
    projector.project({x.data(), static_cast<int>(tokens)}, {matrix}, {paged.data()});
    EXPECT_EQ(paged, packed) << tokens;
  }
}

std::vector<double> times(const Matrix& matrix, const std::vector<double>& x) {
  std::vector<double> result(matrix.rows);
  std::vector<float> row(matrix.cols);
  for (int i = 0; i < matrix.rows; ++i) {
    matrix.read_row(i, row.data());
    for (int j = 0; j < matrix.cols; ++j) result[i] += row[j] * x[j];
  }
  return result;
}

TEST_P(CpuKernels, TheHostAddsUpOnlyTheExpertsThatItIsGiven) {
  constexpr int kHidden = 24;
  constexpr int kWidth = 10;
  const std::size_t hidden = kHidden;
  const std::vector<float> numbers = random_numbers(2, 12 * hidden * kWidth);
  std::vector<MlpWeights> each(4);
  for (auto rest = std::as_bytes(std::span(numbers)); MlpWeights& w : each) {
    w = {{.rows = kWidth, .cols = kHidden},
         {.rows = kWidth, .cols = kHidden},
         {.rows = kHidden, .cols = kWidth}};
    for (Matrix* matrix : {&w.gate, &w.up, &w.down}) {
      matrix->data = rest.data();
      rest = rest.subspan(matrix->bytes());
    }
  }
  std::vector<const Matrix*> all;
  for (const MlpWeights& one : each) all.insert(all.end(), {&one.gate, &one.up, &one.down});
  const auto host = cpu_products(std::string(GetParam().name))(all, 2);
  const std::vector<HostProducts::Choice> choices = {{2, 0.5}, {1, 0}, {0, 0},
                                                     {3, 0},   {0, 2}, {2, -1}};
  for (const std::size_t rows : {1, 3}) {
    const std::vector<float> x = random_numbers(1, rows * hidden);
    std::vector<double> truth(x.size());
    for (std::size_t i = 0; i < 2 * rows; ++i) {
      const MlpWeights& w = each[choices[i].expert];
      const std::span own = std::span(x).subspan(i / 2 * hidden, hidden);
      std::vector<double> gated = times(w.gate, {own.begin(), own.end()});
      const std::vector<double> up = times(w.up, {own.begin(), own.end()});
      for (std::size_t j = 0; j < up.size(); ++j) gated[j] *= sigmoid(gated[j]) * up[j];
      const std::vector<double> result = times(w.down, gated);
      for (std::size_t j = 0; j < hidden; ++j)
        truth[i / 2 * hidden + j] += choices[i].weight * result[j];
    }
    std::vector<float> found(x.size(), 1);
    host->run_experts({each[0].up.rows}, each, std::span(choices).first(2 * rows), x.data(),
                      static_cast<int>(rows), found.data());
    EXPECT_TRUE(close(found, truth)) << rows;
  }
}

}  // namespace
}  // namespace pd::cpu

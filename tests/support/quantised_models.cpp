#include "support/quantised_models.h"

#include <fmt/format.h>

#include <cmath>

#include "base/random.h"
#include "model/encodings/codebooks.h"
#include "support/support.h"

namespace pd::test {
namespace {

int largest_factor(const Scheme& scheme) {
  if (!scheme.grouped() || scheme.microscaled()) return 1;
  if (scheme.has_small_factors()) return 15;
  return !scheme.whole() ? 31 : scheme.affine ? 63 : 127;
}

// About the deviation of the values of random codes.
float spread_of(const Scheme& scheme) {
  const int codes = 1 << scheme.bits;
  if (scheme.whole()) return static_cast<float>(codes) / std::sqrt(12.0F);
  float squares = 0;
  for (int code = 0; code < codes; ++code) {
    if (const float value = scheme.value(code); !std::isnan(value)) squares += value * value;
  }
  return std::sqrt(squares / static_cast<float>(codes)) * scheme.book.unit;
}

class RandomRows : public Quantised {
 public:
  RandomRows(const Scheme& scheme, int rows, int cols, float deviation, std::uint64_t seed)
      : Quantised(scheme, describe(scheme)), rows_(rows, CodedRow(scheme, cols)), seed_(seed) {
    const int codes = 1 << scheme.bits;
    const int factor = largest_factor(scheme);
    const float step = deviation / spread_of(scheme) / static_cast<float>(factor);
    const std::size_t size = size_of(scheme.scale_type);
    for (CodedRow& row : rows_) {
      for (std::uint8_t& code : row.codes) {
        code = below(codes);
        if (std::isnan(scheme.value(code))) --code;
      }
      if (scheme.microscaled()) {
        microscale(row, step);
        continue;
      }
      for (std::size_t at = 0; at < row.scales.size(); at += size) {
        const float scale = step * static_cast<float>(70 + below(60)) / (below(2) ? 100.F : -100.F);
        const float min = scale * static_cast<float>(1 - codes) / 2;
        convert(&scale, DType::kF32, &row.scales[at], scheme.scale_type, 1);
        if (scheme.affine) convert(&min, DType::kF32, &row.mins[at], scheme.scale_type, 1);
      }
      for (std::size_t group = 0; group < row.group_scales.size(); ++group) {
        const int scale = factor - below(factor / 2);
        row.group_scales[group] =
            static_cast<std::int8_t>(scheme.affine || below(2) ? scale : -scale);
        if (scheme.affine) row.group_mins[group] = static_cast<std::int8_t>(scale - below(4));
      }
    }
  }

  void decode(int row, CodedRow& out) const override { out = rows_[row]; }

 private:
  // The factors are from 1/2 to 2. The row's scale has few digits, so that products are exact.
  void microscale(CodedRow& row, float step) {
    const bool powers = row.scheme.factor_type == FactorType::kE8M0;
    for (std::int8_t& factor : row.group_scales) {
      factor = static_cast<std::int8_t>(powers ? kE8M0Bias - 1 + below(3) : 0x30 + below(17));
    }
    row.set_row_scale(std::ldexp(static_cast<float>(8 + below(4)), std::ilogb(step)), 8);
  }

  int below(int limit) { return static_cast<int>(random_bits(seed_, drawn_++) % limit); }

  std::vector<CodedRow> rows_;
  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

}  // namespace

std::vector<Scheme> sample_schemes() {
  return {symmetric_scheme(4),
          symmetric_scheme(5),
          symmetric_scheme(8),
          grouped_scheme(4),
          grouped_scheme(5),
          grouped_scheme(6),
          affine_scheme(4, 32, DType::kF16),
          affine_scheme(5, 32, DType::kF16),
          affine_scheme(2, 64, DType::kF32),
          affine_scheme(3, 128, DType::kBF16),
          affine_scheme(4, 64, DType::kBF16),
          affine_scheme(6, 32, DType::kBF16),
          affine_scheme(8, 128, DType::kF16),
          affine_scheme(4, 128, DType::kF32),
          grouped_scheme(2),
          grouped_scheme(3),
          table_scheme(4, 32, encodings::kIq4Book),
          table_scheme(4, 256, encodings::kIq4Book),
          table_scheme(4, 256, encodings::kIq3XxsBook),
          table_scheme(3, 256, encodings::kIq2Book),
          table_scheme(3, 256, encodings::kIq1Book),
          fp4_scheme(FactorType::kE8M0),
          fp4_scheme(FactorType::kE4M3),
          fp8_scheme(128),
          mxfp8_scheme()};
}

std::string describe(const Scheme& scheme) {
  const std::string kind = scheme.code_type == CodeType::kFp8 ? "fp"
                           : !scheme.whole() ? fmt::format("from{}_table", scheme.value(0))
                           : scheme.affine   ? "affine"
                                             : "symmetric";
  return fmt::format("{}{}_{}_{}_{}", kind, scheme.bits, scheme.block, scheme.group,
                     name_of(scheme.scale_type));
}

std::unique_ptr<Quantised> random_quantised(const Scheme& scheme, int rows, int cols,
                                            float deviation, std::uint64_t seed) {
  return std::make_unique<RandomRows>(scheme, rows, cols, deviation, seed);
}

std::shared_ptr<Model> quantised_model(const std::string& name,
                                       const std::vector<Scheme>& schemes) {
  const std::filesystem::path folder = fixture("quantised/" + name);
  const Config config = read_config(folder);
  auto model = std::const_pointer_cast<Model>(load_model(folder, config, {.random = true}));
  std::size_t turn = 0;
  const auto replace = [&](Matrix& matrix) {
    const Scheme& scheme = schemes[turn++ % schemes.size()];
    if (matrix.cols % scheme.block != 0) return;
    model->quantisers.push_back(
        random_quantised(scheme, matrix.rows, matrix.cols, config.initializer_range, turn));
    matrix = Matrix::of(*model->quantisers.back(), matrix.rows, matrix.cols);
  };
  for (LayerWeights& w : model->layers) {
    AttentionWeights& a = w.attention;
    for (Matrix* matrix : {&a.q, &a.k, &a.v, &a.out, &w.mlp.gate, &w.mlp.up, &w.mlp.down})
      replace(*matrix);
  }
  replace(model->embedding);
  replace(model->head);
  if (model->spec.tied_embeddings) model->head = model->embedding;
  return model;
}

}  // namespace pd::test

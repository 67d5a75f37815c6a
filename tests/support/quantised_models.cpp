#include "support/quantised_models.h"

#include <fmt/format.h>

#include <cmath>

#include "base/random.h"
#include "support/support.h"

namespace pd::test {
namespace {

class RandomRows : public Quantised {
 public:
  RandomRows(const Scheme& scheme, int rows, int cols, float deviation, std::uint64_t seed)
      : Quantised(scheme, describe(scheme)), rows_(rows, CodedRow(scheme, cols)), seed_(seed) {
    const int codes = 1 << scheme.bits;
    const int factor = !scheme.grouped() ? 1 : scheme.affine ? 63 : 127;
    const float step = deviation * std::sqrt(12.0F) / static_cast<float>(codes * factor);
    const std::size_t size = size_of(scheme.scale_type);
    for (CodedRow& row : rows_) {
      for (std::uint8_t& code : row.codes) code = below(codes);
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
          affine_scheme(8, 128, DType::kF16)};
}

std::string describe(const Scheme& scheme) {
  return fmt::format("{}{}_{}_{}", scheme.affine ? "affine" : "symmetric", scheme.bits,
                     scheme.block, name_of(scheme.scale_type));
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

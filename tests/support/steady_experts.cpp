#include <algorithm>
#include <functional>
#include <numeric>

#include "base/random.h"
#include "model/feature_set.h"
#include "model/quantiser.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

// Replaces a matrix by a changed copy, which is stored as the original was.
void edit_rows(Model& model, Matrix& matrix, const std::function<void(int, float*)>& change) {
  if (matrix.rows == 0) return;
  Matrix copy = {matrix.type, matrix.rows, matrix.cols};
  std::byte* data = model.converted.emplace_back(copy.bytes()).data();
  copy.data = data;
  std::vector<float> row(matrix.cols);
  for (int index = 0; index < matrix.rows; ++index) {
    matrix.read_row(index, row.data());
    change(index, row.data());
    convert(row.data(), DType::kF32, data + index * copy.row_bytes(), copy.type, row.size());
  }
  if (matrix.quantised) {
    model.quantisers.push_back(make_quantiser(copy, matrix.quantised->scheme().bits));
    copy = Matrix::of(*model.quantisers.back(), copy.rows, copy.cols);
  }
  matrix = copy;
}

// The first `count` numbers of the residual become the token's own ranking of the experts. No
// layer writes there, and each router reads nothing else.
void steady_routes(Model& model, int count) {
  edit_rows(model, model.embedding, [&](int token, float* row) {
    std::vector<int> ranks(count);
    std::iota(ranks.begin(), ranks.end(), -count / 2);
    std::ranges::sort(ranks, {}, [&](int rank) { return random_bits(token, rank + count); });
    for (int i = 0; i < count; ++i) row[i] = 0.125F * static_cast<float>(ranks[i]);
  });
  if (model.spec.tied_embeddings) model.head = model.embedding;

  const auto set_first = [&](std::vector<float>& vector, float value) {
    if (!vector.empty()) std::fill_n(vector.begin(), count, value);
  };
  const auto silence = [&](Matrix& matrix, std::vector<float>& bias) {
    edit_rows(model, matrix, [&](int index, float* row) {
      if (index < count) std::fill_n(row, matrix.cols, 0.0F);
    });
    set_first(bias, 0);
  };
  int turn = 0;
  for (LayerWeights& w : model.layers) {
    silence(w.attention.out, w.attention.out_bias);
    std::vector<float> no_bias;
    silence(w.latent.out, no_bias);
    silence(w.recurrent.out, no_bias);
    silence(w.mlp.down, w.mlp.down_bias);
    for (MlpWeights& expert : w.experts.each) silence(expert.down, expert.down_bias);
    edit_rows(model, w.experts.router, [&](int expert, float* row) {
      std::fill_n(row, model.spec.hidden, 0.0F);
      row[(expert + turn) % count] = 2;
    });
    set_first(w.feed_forward_norm, 1);
    set_first(w.experts.router_norm, 1);
    // A bias that bars one expert shows in the result, and makes no near tie.
    set_first(w.experts.router_bias, 0);
    if (!w.experts.router_bias.empty()) w.experts.router_bias[turn % count] = -30;
    set_first(w.experts.choice_bias, 0);
    if (!w.experts.choice_bias.empty()) w.experts.choice_bias[turn % count] = -2;
    ++turn;
  }
}

void reach_the_clamps(MlpWeights& expert) {
  for (std::size_t i = 0; i + 2 < expert.gate_bias.size(); i += 16) {
    expert.gate_bias[i] += kClampedSiluLimit + 1;
    expert.up_bias[i + 1] += kClampedSiluLimit + 1;
    expert.up_bias[i + 2] -= kClampedSiluLimit + 1;
  }
}

}  // namespace

std::shared_ptr<Model> steady_model(const std::string& name, int bits) {
  const std::filesystem::path folder = fixture("families/" + name);
  const Config config = read_config(folder);
  WeightOptions options = {.bits = bits, .random = true};
  // A random query is often nearly orthogonal to the keys, and the delta rule's norm then magnifies
  // any rounding. With its products' inputs in bf16, `reference` itself moves by up to 0.37.
  if (config.dtype == DType::kBF16 && features_of(config.spec).has(Feature::kDeltaNet))
    options.type = DType::kF16;
  auto model = std::const_pointer_cast<Model>(load_model(folder, config, options));
  int experts = 0;
  for (LayerWeights& w : model->layers) {
    experts = std::max(experts, w.experts.router.rows);
    for (MlpWeights& expert : w.experts.each) reach_the_clamps(expert);
  }
  if (experts > 0) steady_routes(*model, experts);
  return model;
}

}  // namespace pd::test

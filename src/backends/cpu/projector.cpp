#include "backends/cpu/projector.h"

#include <algorithm>
#include <numeric>

namespace pd::cpu {
namespace {

int centre_of(const Weight& weight) { return cpu::centre_of(weight.matrix.quantised->scheme()); }

}  // namespace

void Projector::prepare(const Input& input, std::initializer_list<const Weight*> weights) {
  tokens_ = input.tokens;
  cols_ = (*weights.begin())->matrix.cols;
  const std::size_t count = static_cast<std::size_t>(tokens_) * cols_;
  values_ = input.norm.empty() ? input.values : normed_.fit<float>(count);

  any_tiles_ = any_matrix_tiles_ = false;
  centres_.clear();
  for (const Weight* weight : weights) {
    if (!weight->panels) {
      const Layout layout = layout_for(weight->matrix.type);
      any_tiles_ |= layout == Layout::kTiles;
      any_matrix_tiles_ |= layout == Layout::kMatrixTiles;
    } else if (const int centre = centre_of(*weight); std::ranges::count(centres_, centre) == 0) {
      centres_.push_back(centre);
      rounded_[centre].fit<Int8Chunk>(2 * count / kChunk);
    }
  }
  const int step = kernels_.tile_tokens;
  const std::size_t padded = round_up(tokens_, step);
  if (any_matrix_tiles_) {
    matrix_tiles_.fit<float>(padded * round_up(cols_, kMatrixStep));
    for (Buffer& scratch : scratch_) scratch.fit<float>(MatrixKernels::scratch_floats(tokens_));
  }
  if (any_tiles_) {
    tiles_.fit<float>(padded * round_up(cols_, kProductStep));
    for (Buffer& scratch : scratch_) scratch.fit<float>(kPanelFloats + kProductRows * padded);
  }
  const int each = any_tiles_ || any_matrix_tiles_ ? step : 4;  // rounding needs no whole tiles
  pool_.run(ceil_div(tokens_, each), [&](int task, int /*thread*/) {
    prepare_tokens(input, {task * each, std::min((task + 1) * each, tokens_)});
  });
}

// This is the one place where a batch can change a token's bits. The matrix unit could take every
// count, but a lone answer would then be up to a tenth slower.
Projector::Layout Projector::layout_for(DType type) const {
  if (kernels_.matrix && type != DType::kF32 && tokens_ >= kMatrixStreamTokens) {
    return Layout::kMatrixTiles;
  }
  return tokens_ > kernels_.stream_tokens ? Layout::kTiles : Layout::kRows;
}

void Projector::prepare_tokens(const Input& input, Range tokens) {
  const std::size_t width = cols_;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    if (!input.norm.empty()) {
      kernels_.rms_norm(input.values + token * width, input.norm.data(), cols_, norm_eps_,
                        normed_.as<float>() + token * width);
    }
    for (const int centre : centres_) {
      kernels_.round_inputs(values_ + token * width, cols_, centre,
                            {rounded_.at(centre).as<Int8Chunk>(), tokens_, width, token});
    }
  }
  if (any_matrix_tiles_) {
    kernels_.matrix->pack(
        values_ + tokens.begin * width, tokens.size(), cols_, MatrixKernels::tile_width(tokens_),
        matrix_tiles_.as<float>() + tokens.begin * round_up<std::size_t>(width, kMatrixStep));
  }
  if (any_tiles_) {
    kernels_.pack(values_ + tokens.begin * width, tokens.size(), cols_,
                  tiles_.as<float>() + tokens.begin * round_up<std::size_t>(width, kProductStep));
  }
}

std::span<const Projector::Task> Projector::cut(std::initializer_list<int> heights) {
  const int total = std::reduce(heights.begin(), heights.end());
  tasks_.clear();
  int left = total;
  for (int weight = 0; const int height : heights) {
    for (int row = 0; row < height; row = tasks_.back().rows.end) {
      tasks_.push_back({weight, {row, std::min(row + task_rows(total, left), height)}});
      left -= tasks_.back().rows.size();
    }
    ++weight;
  }
  return tasks_;
}

// Tasks that start large and shrink as the rows run out suit a few tokens, since memory gives long
// runs sooner than short ones. They suit the matrix unit too, which loses half its speed while
// another thread shares its core. Its plain weights need many rows to pay for reading the input.
int Projector::task_rows(int total, int left) const {
  const int threads = pool_.size();
  if (fills_matrix_unit() && !any_tiles_) {
    const int least = any_matrix_tiles_ ? std::min(4 * kMatrixStep, ceil_div(total, threads)) : 1;
    return round_up(std::clamp(left / (2 * threads), least, kMatrixRows), kMatrixStep);
  }
  // Plain weights have few tokens for as long as they stream; panels, up to a quarter of a tile.
  const bool few = centres_.empty() ? !any_tiles_ : 4 * tokens_ <= kernels_.tile_tokens;
  const int rows = few ? std::max(ceil_div(2 * left, 3 * threads), total / (32 * threads))
                       : ceil_div(total, round_up(ceil_div(total, kProductRows), threads));
  if (centres_.empty()) return round_up(rows, any_matrix_tiles_ ? 16 : 12);  // whole tiles
  const bool streams = tokens_ == 1 && total >= threads * kStreams * kernels_.lanes;
  const bool pairs = rows > kernels_.lanes;  // of panels, which share their inputs
  return round_up(rows, kernels_.lanes * (streams ? kStreams : pairs ? 2 : 1));
}

void Projector::multiply(const Weight& weight, Range rows, float* out, bool accumulate,
                         int thread) const {
  const Matrix& matrix = weight.matrix;
  const std::size_t stride = matrix.rows;
  auto* scratch = scratch_[thread].as<float>();
  if (weight.panels) {
    const Int8Product product = {matrix.quantised->scheme(),
                                 cols_,
                                 weight.panels,
                                 panel_bytes(matrix, kernels_.lanes),
                                 rows,
                                 rounded_.at(centre_of(weight)).as<Int8Chunk>(),
                                 tokens_,
                                 out,
                                 stride,
                                 accumulate};
    if (fills_matrix_unit()) return kernels_.matrix->multiply_int8(product);
    return kernels_.multiply_int8(product);
  }
  const auto product_of = [&](const float* input) {
    return Product{matrix, rows, input, tokens_, out, stride, accumulate};
  };
  switch (layout_for(matrix.type)) {
    case Layout::kRows:
      return kernels_.stream(product_of(values_));
    case Layout::kTiles:
      return kernels_.multiply(product_of(tiles_.as<float>()), scratch);
    case Layout::kMatrixTiles:
      return (fills_matrix_unit() ? kernels_.matrix->multiply : kernels_.matrix->stream)(
          product_of(matrix_tiles_.as<float>()), scratch);
  }
}

}  // namespace pd::cpu

#include "backends/coreml/chunk.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace pd::coreml {

template <class Fill>
std::vector<Half> Chunk::columns(int rows, const Fill& fill) const {
  std::vector<float> numbers(static_cast<std::size_t>(rows) * layout_.chunk);
  for (int column = 0; column < layout_.chunk; ++column)
    fill(real(column), std::span(numbers).subspan(std::size_t{1} * column * rows, rows));
  return transposed(to_halves(numbers).data(), rows, layout_.chunk, rows);
}

std::vector<Half> Chunk::embed(const Model& model) const {
  const ModelSpec& spec = model.spec;
  return columns(spec.hidden, [&](int column, std::span<float> row) {
    model.embedding.read_row(tokens_[column], row.data());
    float factor = spec.embedding_scale * layout_.hidden_scale;
    if (spec.embedding_norm) {
      const float squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.F);
      factor /= std::sqrt(squares / static_cast<float>(spec.hidden) + spec.norm_eps);
    }
    for (float& number : row) number *= factor;
  });
}

std::vector<Half> Chunk::layer_tables(const Model& model) const {
  const float scale = model.spec.layer_input.value_or(LayerInputSpec()).table_scale;
  return columns(model.input_table.cols, [&](int column, std::span<float> row) {
    model.input_table.read_row(tokens_[column], row.data());
    for (float& number : row) number *= scale;
  });
}

Chunk::Tables Chunk::rope_tables(const Rope& rope) const {
  const int half = rope.dim() / 2;
  const std::vector<Half> angles = columns(rope.dim(), [&](int column, std::span<float> row) {
    rope.angles(positions_.begin + column, row);
  });
  const auto middle = angles.begin() + std::ptrdiff_t{half} * layout_.chunk;
  Tables tables = {{angles.begin(), middle}, {middle, angles.end()}};
  for (Half& sine : tables.sin) sine ^= 0x8000;
  tables.cos.insert(tables.cos.end(), angles.begin(), middle);
  tables.sin.insert(tables.sin.end(), middle, angles.end());
  return tables;
}

std::vector<Half> Chunk::growth(const QueryGrowth& rule) const {
  return columns(
      1, [&](int column, std::span<float> row) { row[0] = rule.at(positions_.begin + column); });
}

std::vector<Half> Chunk::real_columns() const {
  std::vector<Half> ones(positions_.size(), to_half(1));
  ones.resize(layout_.chunk);
  return ones;
}

std::vector<Half> Chunk::mask(int window, int past) const {
  const std::size_t keys = past + layout_.chunk;
  std::vector<Half> mask(layout_.chunk * keys, to_half(kMasked));
  const std::size_t query_stride = layout_.head_by_head() ? 1 : keys;
  const std::size_t key_stride = layout_.head_by_head() ? layout_.chunk : 1;
  for (int query = 0; query < layout_.chunk; ++query) {
    const int position = positions_.begin + real(query);
    for (int seen = window > 0 ? std::max(position - window + 1, 0) : 0; seen <= position; ++seen) {
      const int key = seen < positions_.begin ? seen % past : past + seen - positions_.begin;
      mask[query * query_stride + key * key_stride] = 0;
    }
  }
  return mask;
}

std::vector<Half> transposed(const Half* from, std::size_t stride, int rows, int columns) {
  constexpr int kBand = 32;  // rows whose numbers fill one cache line of the result
  std::vector<Half> to(static_cast<std::size_t>(rows) * columns);
  for (int first = 0; first < rows; first += kBand) {
    const int last = std::min(first + kBand, rows);
    for (std::size_t j = 0; j < columns; ++j) {
      for (int i = first; i < last; ++i) to[j * rows + i] = from[i * stride + j];
    }
  }
  return to;
}

}  // namespace pd::coreml

#include "backends/coreml/chunk.h"

#include <algorithm>

namespace pd::coreml {

std::vector<Half> Chunk::embed(const Matrix& embedding, std::span<const Token> tokens) const {
  std::vector<Half> row(embedding.cols);
  std::vector<Half> x(row.size() * layout_.chunk);
  for (int column = 0; column < layout_.chunk; ++column) {
    embedding.read_row(tokens[real(column)], row.data(), DType::kF16);
    transpose(row.data(), 0, 1, embedding.cols, &x[column], layout_.chunk);
  }
  return x;
}

Chunk::Tables Chunk::rope_tables(const Rope& rope) const {
  const std::size_t half = rope.frequencies.size();
  const std::size_t columns = layout_.chunk;
  std::vector<float> angles(2 * half);
  Tables tables = {std::vector<Half>(2 * half * columns), std::vector<Half>(2 * half * columns)};
  for (int column = 0; column < layout_.chunk; ++column) {
    rope.angles(positions_.begin + real(column), angles);
    for (std::size_t i = 0; i < half; ++i) {
      const std::size_t first = i * columns + column;
      const std::size_t second = first + half * columns;
      tables.cos[first] = tables.cos[second] = to_half(angles[i]);
      tables.sin[first] = to_half(-angles[half + i]);
      tables.sin[second] = to_half(angles[half + i]);
    }
  }
  return tables;
}

std::vector<Half> Chunk::mask(int window) const {
  std::vector<Half> mask(static_cast<std::size_t>(layout_.chunk) * layout_.keys(),
                         to_half(kMasked));
  const std::size_t query_stride = layout_.head_by_head() ? 1 : layout_.keys();
  const std::size_t key_stride = layout_.head_by_head() ? layout_.chunk : 1;
  for (int query = 0; query < layout_.chunk; ++query) {
    const int position = positions_.begin + real(query);
    for (int seen = window > 0 ? std::max(position - window + 1, 0) : 0; seen <= position; ++seen) {
      const int key = seen < positions_.begin ? seen : layout_.past + seen - positions_.begin;
      mask[query * query_stride + key * key_stride] = 0;
    }
  }
  return mask;
}

void transpose(const Half* from, std::size_t from_stride, int rows, int columns, Half* to,
               std::size_t to_stride) {
  constexpr int kBand = 32;  // rows whose numbers fill one cache line of `to`
  for (int first = 0; first < rows; first += kBand) {
    const int last = std::min(first + kBand, rows);
    for (int j = 0; j < columns; ++j) {
      for (int i = first; i < last; ++i) to[j * to_stride + i] = from[i * from_stride + j];
    }
  }
}

}  // namespace pd::coreml

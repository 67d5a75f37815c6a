#include "backends/mlx/module/linear.h"

#include <algorithm>

#include "backends/mlx/module/stacking.h"

namespace pd::mlx {
namespace {

bool stored_alike(const Matrix& a, const Matrix& b) {
  if (!a.quantised || !b.quantised) return !a.quantised && !b.quantised;
  return a.quantised->scheme() == b.quantised->scheme();
}

mx::array stack_plain(std::span<const Matrix> matrices, DType type, ThreadPool& pool) {
  mx::array stacked = allocate({total_rows(matrices), matrices.front().cols}, type);
  const std::size_t row_bytes = matrices.front().cols * size_of(type);
  auto* to = stacked.data<std::byte>();
  for (const Matrix& matrix : matrices) {
    copy_in_runs(matrix, pool, [&](Range rows) {
      for (int row = rows.begin; row < rows.end; ++row) {
        matrix.read_row(row, to + row * row_bytes, type);
      }
    });
    to += matrix.rows * row_bytes;
  }
  return stacked;
}

}  // namespace

Linear::Linear(std::initializer_list<Matrix> matrices, DType type, ThreadPool& pool) {
  for (const Matrix* first = matrices.begin(); first != matrices.end();) {
    const Matrix* last = std::find_if_not(
        first, matrices.end(), [&](const Matrix& next) { return stored_alike(*first, next); });
    const std::span alike(first, last);
    if (!first->quantised) {
      parts_.emplace_back(stack_plain(alike, type, pool));
    } else if (SmallFloats::holds(first->quantised->scheme())) {
      parts_.emplace_back(SmallFloats(alike, type, pool));
    } else {
      parts_.emplace_back(Packed(alike, type, pool));
    }
    first = last;
  }
}

std::size_t Linear::most_bytes(const Matrix& matrix, DType type) {
  if (!matrix.quantised) return size_of(type) * matrix.rows * matrix.cols;
  const bool floats = SmallFloats::holds(matrix.quantised->scheme());
  return floats ? SmallFloats::most_bytes(matrix) : Packed::most_bytes(matrix);
}

mx::array Linear::operator()(const mx::array& x, const std::optional<mx::array>& bias) const {
  std::vector<mx::array> products;
  for (const Part& part : parts_) {
    if (const auto* packed = std::get_if<Packed>(&part)) {
      products.push_back(packed->multiply(mx::astype(x, packed->type())));
      continue;
    }
    if (const auto* floats = std::get_if<SmallFloats>(&part)) {
      products.push_back(floats->multiply(x));
      continue;
    }
    const mx::array plain = mx::transpose(std::get<mx::array>(part));
    const mx::array input = mx::astype(x, plain.dtype());
    if (bias && parts_.size() == 1) return mx::addmm(*bias, input, plain);
    products.push_back(mx::matmul(input, plain));
  }
  const mx::array product = mx::concatenate(std::move(products), 1);
  return bias ? product + *bias : product;
}

mx::Dtype Linear::type() const {
  if (const auto* floats = std::get_if<SmallFloats>(&parts_.front())) return floats->type();
  const auto* packed = std::get_if<Packed>(&parts_.front());
  return packed ? packed->type() : std::get<mx::array>(parts_.front()).dtype();
}

mx::array Linear::rows(const mx::array& indices) const {
  if (const auto* packed = std::get_if<Packed>(&parts_.front())) return packed->rows(indices);
  if (const auto* floats = std::get_if<SmallFloats>(&parts_.front())) return floats->rows(indices);
  return mx::astype(mx::take(std::get<mx::array>(parts_.front()), indices, 0), mx::float32);
}

}  // namespace pd::mlx

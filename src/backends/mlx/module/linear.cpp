#include "backends/mlx/module/linear.h"

#include "backends/mlx/module/stacking.h"
#include "base/overloaded.h"

namespace pd::mlx {
namespace {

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

Linear::Linear(const std::vector<Matrix>& matrices, DType type, ThreadPool& pool, int experts) {
  const std::size_t each = matrices.size() / experts;
  for (std::size_t first = 0, last = 0; first < each; first = last) {
    while (last < each && alike(matrices[first], matrices[last])) ++last;
    std::vector<Matrix> stack;
    for (auto own = matrices.begin(); own != matrices.end(); own += each) {
      stack.insert(stack.end(), own + first, own + last);
    }
    if (!stack.front().quantised) {
      parts_.emplace_back(stack_plain(stack, type, pool));
    } else if (SmallFloats::holds(stack.front().quantised->scheme())) {
      parts_.emplace_back(SmallFloats(stack, type, pool));
    } else if (Blocks::holds(stack.front().quantised->scheme())) {
      parts_.emplace_back(Blocks(stack, pool));
    } else {
      parts_.emplace_back(Packed(stack, type, pool));
    }
  }
}

bool Linear::alike(const Matrix& a, const Matrix& b) {
  if (!a.quantised || !b.quantised) return !a.quantised && !b.quantised;
  return a.quantised->scheme() == b.quantised->scheme();
}

std::size_t Linear::most_bytes(const Matrix& matrix, DType type) {
  if (!matrix.quantised) return size_of(type) * matrix.rows * matrix.cols;
  const Scheme& scheme = matrix.quantised->scheme();
  if (SmallFloats::holds(scheme)) return SmallFloats::most_bytes(matrix);
  return Blocks::holds(scheme) ? Blocks::most_bytes(matrix) : Packed::most_bytes(matrix);
}

std::size_t Linear::expanded_bytes(const Matrix& matrix) {
  const bool in_blocks = matrix.quantised && Blocks::holds(matrix.quantised->scheme());
  return in_blocks ? Packed::most_bytes(matrix) : SmallFloats::expanded_bytes(matrix);
}

mx::array Linear::operator()(const mx::array& x, const std::optional<mx::array>& bias) const {
  if (!bias) return multiply(x, nullptr);
  const auto* plain = std::get_if<mx::array>(&parts_.front());
  if (!plain || parts_.size() > 1) return multiply(x, nullptr) + *bias;
  return mx::addmm(*bias, mx::astype(x, plain->dtype()), mx::transpose(*plain));
}

mx::array Linear::multiply(const mx::array& x, const Picks* picks) const {
  const Overloaded product = {
      [&](const mx::array& plain) { return plain_product(x, plain, picks); },
      [&](const Packed& packed) { return packed.multiply(mx::astype(x, packed.type()), picks); },
      [&](const auto& other) { return other.multiply(x, picks); }};
  std::vector<mx::array> products;
  products.reserve(parts_.size());
  for (const Part& part : parts_) products.push_back(std::visit(product, part));
  return mx::concatenate(std::move(products), 1);
}

// Each row is brought within 1 for an f16 product, which keeps the weights exact and their size.
mx::array Linear::unbounded(const mx::array& x, const Picks* picks) const {
  if (type() != mx::float16) return multiply(x, picks);
  const mx::array peak = mx::maximum(mx::max(mx::abs(x), 1, /*keepdims=*/true), mx::array(1.0F));
  return multiply(x / peak, picks) * peak;
}

mx::Dtype Linear::type() const {
  const Overloaded of = {[](const mx::array& plain) { return plain.dtype(); },
                         [](const auto& quantised) { return quantised.type(); }};
  return std::visit(of, parts_.front());
}

mx::array Linear::rows(const mx::array& indices) const {
  const Overloaded take = {
      [&](const mx::array& plain) { return mx::astype(mx::take(plain, indices, 0), mx::float32); },
      [&](const auto& quantised) { return quantised.rows(indices); }};
  return std::visit(take, parts_.front());
}

}  // namespace pd::mlx

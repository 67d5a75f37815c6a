#pragma once

#include <span>
#include <vector>

#include "backends/coreml/half.h"
#include "backends/coreml/layout.h"

namespace pd::coreml {

// What a mask adds to a score that must not count. Apple advises against infinity.
inline constexpr float kMasked = -40000;

// The tokens of one call, and the arrays that depend on them. Each has a column for each token.
//
// Padding repeats the last real column in every array: its token, position and mask. It therefore
// computes the same numbers, or after a convolution like ones, and does not overflow on its own.
class Chunk {
 public:
  // `layout` and `tokens` must outlive this. There are 1 to layout.chunk tokens.
  Chunk(const Layout& layout, int start, std::span<const Token> tokens)
      : layout_(layout),
        positions_{start, start + static_cast<int>(tokens.size())},
        tokens_(tokens) {}

  Range positions() const { return positions_; }

  // Times the layout's hidden_scale.
  std::vector<Half> embed(const Model& model) const;
  // [layers][width][chunk], times the table's scale.
  std::vector<Half> layer_tables(const Model& model) const;

  struct Tables {
    std::vector<Half> cos, sin;
  };
  Tables rope_tables(const Rope& rope) const;
  std::vector<Half> growth(const QueryGrowth& rule) const;
  std::vector<Half> real_columns() const;  // 1, and 0 for padding

  // `window` is 0 for a layer that sees all earlier positions, which lie in `past` columns.
  std::vector<Half> mask(int window, int past) const;

 private:
  // The real column that `column` is, or repeats.
  int real(int column) const { return std::min(column, positions_.size() - 1); }
  // fill(real column, its `rows` numbers)
  template <class Fill>
  std::vector<Half> columns(int rows, const Fill& fill) const;

  const Layout& layout_;
  Range positions_;
  std::span<const Token> tokens_;
};

// The columns of [rows][columns] as rows. Rows of `from` are `stride` numbers apart.
std::vector<Half> transposed(const Half* from, std::size_t stride, int rows, int columns);

}  // namespace pd::coreml

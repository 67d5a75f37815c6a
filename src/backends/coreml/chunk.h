#pragma once

#include <span>
#include <vector>

#include "backends/coreml/half.h"
#include "backends/coreml/layout.h"
#include "model/model.h"

namespace pd::coreml {

// What a mask adds to a score that must not count. Infinity would give NaN on the Neural Engine.
inline constexpr float kMasked = -40000;

// The positions of one call, and the arrays that depend on them.
//
// Padding repeats the last real column in every array: its token, position and mask. It therefore
// computes the very same numbers, and cannot overflow, and so poison real columns, on its own.
class Chunk {
 public:
  // `layout` must outlive this. `positions` holds 1 to layout.chunk of them.
  Chunk(const Layout& layout, Range positions) : layout_(layout), positions_(positions) {}

  Range positions() const { return positions_; }

  // `tokens` has one for each position.
  std::vector<Half> embed(const Matrix& embedding, std::span<const Token> tokens) const;

  struct Tables {
    std::vector<Half> cos, sin;
  };
  Tables rope_tables(const Rope& rope) const;

  // `window` is 0 for a layer that sees all earlier positions.
  std::vector<Half> mask(int window) const;

 private:
  // The real column that `column` is, or repeats.
  int real(int column) const { return std::min(column, positions_.size() - 1); }

  const Layout& layout_;
  Range positions_;
};

// to[j * to_stride + i] = from[i * from_stride + j], for i below `rows` and j below `columns`.
void transpose(const Half* from, std::size_t from_stride, int rows, int columns, Half* to,
               std::size_t to_stride);

}  // namespace pd::coreml

#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "model/matrix.h"

namespace pd {

// A matrix as `mlx_lm.convert -q` stores it, in an affine scheme. `codes` lies in `file` and has a
// bit stream for each row; `scales` and `biases` are [rows, blocks]. Nothing is copied.
std::unique_ptr<Quantised> make_mlx_quantised(const Scheme& scheme,
                                              std::span<const std::byte> codes,
                                              const MappedFile& file, const Matrix& scales,
                                              const Matrix& biases);

}  // namespace pd

#pragma once

#include <memory>
#include <string>

#include "model/encodings/stored.h"

namespace pd {

// The weight `name` as `mlx_lm.convert -q` stores it in an affine scheme, or null if it is stored
// otherwise. Nothing is copied. Throws Error if its tensors do not fit each other or `shape`.
std::unique_ptr<Quantised> find_mlx_quantised(const encodings::Tensors& tensors,
                                              const std::string& name,
                                              const encodings::Shape& shape);

}  // namespace pd

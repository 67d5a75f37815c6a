#pragma once

#include "backends/mlx/module/blocks.h"

namespace pd::mlx {

// block_dot.h as a Metal kernel, which is compiled at its first use. Empty where there is no Metal.
Blocks::Product make_block_kernel();

}  // namespace pd::mlx

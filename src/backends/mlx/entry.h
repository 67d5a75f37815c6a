#pragma once

#include "backends/mlx/mlx.h"

// All that the program asks of the module by name. The caller owns the result.
extern "C" pd::Backend* pd_new_mlx_backend(const pd::MlxOptions* options);

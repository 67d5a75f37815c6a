#pragma once

#include <filesystem>
#include <memory>

#include "device/backend.h"

namespace pd {

struct MlxOptions {
  // Keep 16-bit weights in 16 bits, as on a GPU, even where MLX has only the CPU. Otherwise the CPU
  // computes in f32, since MLX's 16-bit products are slower there.
  bool narrow_on_cpu = false;
  // The module that holds the MLX code; by default it is beside the program or in ../lib.
  std::filesystem::path module;
};

// Apple's GPU through MLX; elsewhere, whatever device MLX has. Nothing of MLX is loaded until the
// device is asked for. Without MLX, in the build or on the machine, the device is unavailable and
// says why.
std::unique_ptr<Backend> make_mlx_backend(MlxOptions options = {});

}  // namespace pd

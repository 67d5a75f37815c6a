#pragma once

#include <cstddef>
#include <cstdint>

// The simulator's inner loops, in f32. All of them pass NaN on.
namespace pd::coreml::sim {

inline constexpr int kTileRows = 6;
inline constexpr int kPanelColumns = 16;

// A run of numbers, or one number that stands for the whole run.
struct Run {
  const float* data = nullptr;
  bool repeats = false;
};

struct Kernels {
  // From f16; for finite numbers only.
  void (*widen)(const void* from, float* to, std::size_t count);
  // Rounds each to the nearest f16, ties to even. Returns the largest finite magnitude.
  float (*round)(float* values, std::size_t count);
  // tile[kTileRows][kPanelColumns] = rows[kTileRows][depth] * panel[depth][kPanelColumns]
  void (*multiply)(const float* rows, const float* panel, std::size_t depth, float* tile);
  void (*add)(Run x, Run y, float* out, std::size_t count);
  void (*mul)(Run x, Run y, float* out, std::size_t count);
  void (*sigmoid)(const float* x, float* out, std::size_t count);
  void (*softmax)(float* values, std::size_t count);
};

// For the best instruction set of this processor.
Kernels best_kernels();

}  // namespace pd::coreml::sim

#pragma once

#include <cstddef>
#include <cstdint>

// The simulator's inner loops, in f32.
namespace pd::coreml::sim {

inline constexpr int kTileRows = 6;
inline constexpr int kPanelColumns = 16;

// The least that rounds to infinity in f16, and the least that the Neural Engine makes infinite as
// it leaves a sum of products.
inline constexpr float kF16Limit = 65520;
inline constexpr float kProductLimit = 32760;

// A run of numbers, or one number that stands for the whole run.
struct Run {
  const float* data = nullptr;
  bool repeats = false;
};

struct Kernels {
  // From f16; for finite numbers only.
  void (*widen)(const void* from, float* to, std::size_t count);
  // Rounds each to the nearest f16, ties to even. What reaches `limit` becomes infinite, and NaN
  // becomes 0. Returns the largest finite magnitude.
  float (*round)(float* values, std::size_t count, float limit);
  // tile[kTileRows][kPanelColumns] = rows[kTileRows][depth] * panel[depth][kPanelColumns]
  void (*multiply)(const float* rows, const float* panel, std::size_t depth, float* tile);
  void (*add)(Run x, Run y, float* out, std::size_t count);
  void (*sub)(Run x, Run y, float* out, std::size_t count);
  void (*mul)(Run x, Run y, float* out, std::size_t count);
  void (*maximum)(Run x, Run y, float* out, std::size_t count);
  void (*minimum)(Run x, Run y, float* out, std::size_t count);
  void (*softmax)(float* values, std::size_t count);
};

// For the best instruction set of this processor.
Kernels best_kernels();

}  // namespace pd::coreml::sim

#pragma once

#include "model/spec.h"

// What holds for a model's settings, whichever kind of file gives them.
namespace pd {

// Far beyond any published model, and small enough that products of sizes cannot overflow.
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxCount = 1 << 10;  // layers or heads
inline constexpr int kMaxContext = 1 << 30;

// YaRN's settings, as its paper names them.
struct Yarn {
  double factor = 1;
  int original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;

  // The usual Rope::scale is gain(1).
  double gain(double weight) const;
  // Stretches spec.rope, which is plain with base `theta`, and lengthens spec.context.
  void apply(double theta, ModelSpec& spec) const;
};

}  // namespace pd

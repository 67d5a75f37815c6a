#pragma once

#include <span>
#include <vector>

namespace pd {

// Rotary position embedding. Numbers i and i + head_dim / 2 of a head form a pair, which is turned
// by position * frequencies[i] and multiplied by `scale`.
struct Rope {
  std::vector<float> frequencies;  // [head_dim / 2]
  float scale = 1;

  static Rope plain(int head_dim, double theta);

  // The three ways in which published models stretch RoPE over a longer context.
  void stretch_linearly(double factor);
  void stretch_llama3(double factor, double original_context, double low_turns, double high_turns);
  // Pairs below `fast` are kept, those above `slow` are divided by `factor`, the rest are blended.
  void stretch_yarn(double factor, double fast, double slow);

  // Writes head_dim / 2 cosines, then as many sines, all times `scale`.
  void angles(int position, std::span<float> out) const;
};

}  // namespace pd

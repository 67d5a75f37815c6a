#pragma once

#include <span>
#include <vector>

namespace pd {

// Rotary position embedding. Numbers i and i + dim() / 2 of a head form a pair, which is turned by
// position * frequencies[i] and multiplied by `scale`. Any numbers from dim() on stay as they are.
struct Rope {
  std::vector<float> frequencies;  // 0 for a pair that does not turn; empty for no RoPE at all
  float scale = 1;

  static Rope plain(int dim, double theta);

  int dim() const { return 2 * static_cast<int>(frequencies.size()); }
  bool operator==(const Rope&) const = default;

  // The three ways in which published models stretch RoPE over a longer context.
  void stretch_linearly(double factor);
  void stretch_llama3(double factor, double original_context, double low_turns, double high_turns);
  // Pairs below `fast` are kept, those above `slow` are divided by `factor`, the rest are blended.
  void stretch_yarn(double factor, double fast, double slow);

  // Writes dim() / 2 cosines, then as many sines, all times `scale`.
  void angles(int position, std::span<float> out) const;
};

}  // namespace pd

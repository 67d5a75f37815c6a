#include "model/config_rules.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pd {

double Yarn::gain(double weight) const {
  return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
}

void Yarn::apply(double theta, ModelSpec& spec) const {
  // The pair that makes `turns` full turns over the original context.
  const auto pair_turning = [&](double turns) {
    return spec.head_dim * std::log(original_context / (turns * 2 * std::numbers::pi)) /
           (2 * std::log(theta));
  };
  double fast = pair_turning(beta_fast);
  double slow = pair_turning(beta_slow);
  if (truncate) {
    fast = std::floor(fast);
    slow = std::ceil(slow);
  }
  spec.rope.stretch_yarn(factor, std::max(fast, 0.0), std::min(slow, spec.head_dim - 1.0));
  // Qwen's makers have users add YaRN without raising max_position_embeddings.
  spec.context =
      static_cast<int>(std::clamp<double>(original_context * factor, spec.context, kMaxContext));
}

}  // namespace pd

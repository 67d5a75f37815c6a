#include "model/config_rules.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pd {

double Yarn::gain(double weight) const {
  return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
}

void Yarn::apply(double theta, Rope& rope, int& context) const {
  // The pair that makes `turns` full turns over the original context.
  const auto pair_turning = [&](double turns) {
    return rope.dim() * std::log(original_context / (turns * 2 * std::numbers::pi)) /
           (2 * std::log(theta));
  };
  double fast = pair_turning(beta_fast);
  double slow = pair_turning(beta_slow);
  if (truncate) {
    fast = std::floor(fast);
    slow = std::ceil(slow);
  }
  rope.stretch_yarn(factor, std::max(fast, 0.0), std::min(slow, rope.dim() - 1.0));
  // Qwen's makers have users add YaRN without raising max_position_embeddings.
  context = static_cast<int>(std::clamp<double>(original_context * factor, context, kMaxContext));
}

int add_rope(ModelSpec& spec, const Rope& rope) {
  const auto index = std::ranges::find(spec.ropes, rope) - spec.ropes.begin();
  if (index == std::ssize(spec.ropes)) spec.ropes.push_back(rope);
  return static_cast<int>(index);
}

// As trained, the projection is divided by the root of the hidden size before its norm, the table
// is multiplied by the root of the width, and their sum is divided by the root of 2.
void add_layer_inputs(ModelSpec& spec, int width, Activation activation) {
  spec.layer_input = {width, activation, spec.norm_eps * static_cast<float>(spec.hidden),
                      std::sqrt(static_cast<float>(width) / 2)};
}

TensorPlaces latent_attention_in(const std::string& q_up, const std::string& q,
                                 const std::string& kv_down, const std::string& kv_up) {
  using enum Role;
  using enum TensorPlace::Form;
  return {{kQueryPlain, q_up, kByHead},
          {.role = kQueryRope, .name = q_up, .form = kByHead, .paired = true},
          {kQueryPlain, q, kByHead},
          {.role = kQueryRope, .name = q, .form = kByHead, .paired = true},
          {kLatent, kv_down, kJoined},
          {.role = kKeyRope, .name = kv_down, .form = kJoined, .paired = true},
          {.role = kKeyUp, .name = kv_up, .form = kByHead, .transposed = true},
          {kValueUp, kv_up, kByHead}};
}

void fold_branch_scale(ModelSpec& spec, float factor) {
  spec.embedding_scale /= factor;
  spec.norm_eps /= factor * factor;
}

}  // namespace pd

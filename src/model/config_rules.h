#pragma once

#include "model/roles.h"
#include "model/spec.h"

// What holds for a model's settings, whichever kind of file gives them.
namespace pd {

// Far beyond any published model, and small enough that products of sizes cannot overflow.
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxCount = 1 << 10;  // layers, heads or experts
inline constexpr int kMaxExpertWidth = 1 << 18;
inline constexpr int kMaxLayerInput = 1 << 12;
inline constexpr int kMaxContext = 1 << 30;

// The mixer of a family's layers that are not plain attention.
enum class Hybrid { kNone, kDeltaNet, kMamba2, kShortConv, kLatentAttention };

// YaRN's settings, as its paper names them.
struct Yarn {
  double factor = 1;
  int original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;

  // The usual Rope::scale is gain(1).
  double gain(double weight) const;
  // Stretches `rope`, which is plain with base `theta`, and lengthens `context`.
  void apply(double theta, Rope& rope, int& context) const;
};

// The index of `rope` in spec.ropes, where it is added if it is new.
int add_rope(ModelSpec& spec, const Rope& rope);

// Gives the layers inputs of their own. The spec must have its hidden size and its epsilon.
void add_layer_inputs(ModelSpec& spec, int width, Activation activation);

// The places of latent attention's joined matrices, as DeepSeek first laid them out. The queries
// are in `q_up` if they have a rank of their own, and otherwise in `q`.
TensorPlaces latent_attention_in(const std::string& q_up, const std::string& q,
                                 const std::string& kv_down, const std::string& kv_up);

// For a model that multiplies each branch by `factor` before adding it. Dividing the whole residual
// by that instead changes no norm's result, if the epsilon follows. Every norm must be of the
// residual, and the spec must have its embedding's scale and its epsilon.
void fold_branch_scale(ModelSpec& spec, float factor);

}  // namespace pd

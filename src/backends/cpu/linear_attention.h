#pragma once

#include "backends/cpu/batch.h"

namespace pd::cpu {

// A layer's Gated DeltaNet or Mamba-2, from the hidden state to the output matrix.
class LinearAttentionMixer {
 public:
  explicit LinearAttentionMixer(Batch& batch) : batch_(batch) {}

  // With `outputs_only`, the rows that need no logits are dropped once they are in the state.
  void run(const LinearAttentionSpec& spec, int layer, bool outputs_only, Projector::Output out);

 private:
  void project(const LinearAttentionSpec& spec, int layer);
  void convolve(const LinearAttentionSpec& spec, int layer);
  void recur(const LinearAttentionSpec& spec, int layer);
  void gate_and_norm(const LinearAttentionSpec& spec, int layer);

  Batch& batch_;
  Activations q_, k_, v_, gate_;  // y replaces v, and the heads' result the gate
  Activations step_, strength_;
  Activations head_decays_, head_strengths_;  // [heads][rows]
};

}  // namespace pd::cpu

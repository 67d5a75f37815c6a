#pragma once

#include <span>

#include "backends/cpu/attention.h"
#include "backends/cpu/batch.h"

namespace pd::cpu {

// A layer's latent attention, from the hidden state to the output matrix. To the pages and the
// kernel it is attention with one KV head, whose key is the cached row.
class LatentAttentionMixer {
 public:
  LatentAttentionMixer(Batch& batch, AttentionMixer& attention)
      : batch_(batch), attention_(attention) {}

  // With `outputs_only`, the rows that need no logits are dropped once their KV is stored.
  void run(const LatentAttentionSpec& spec, int layer, bool outputs_only, Projector::Output out);

 private:
  void store_rows(const LatentAttentionSpec& spec, int layer);
  void make_queries(const LatentAttentionSpec& spec, int layer);
  void project_heads(std::span<const Weight> weights, const Activations& from, int from_step,
                     const Activations& to, int to_step);

  Batch& batch_;
  AttentionMixer& attention_;
  Activations latent_, k_rope_, q_down_, q_plain_, q_rope_;
  Activations queries_, means_;  // [rows][heads][row_dim]
  Activations results_;
  Activations head_inputs_, head_outputs_;  // [heads][rows][a matrix's columns or rows]
};

}  // namespace pd::cpu

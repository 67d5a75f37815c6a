#pragma once

#include <memory>
#include <span>

#include "backends/cpu/attention.h"
#include "backends/cpu/batch.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/latent_attention.h"
#include "backends/cpu/layer_input.h"
#include "backends/cpu/linear_attention.h"
#include "backends/cpu/mlp.h"
#include "backends/cpu/short_conv.h"

namespace pd::cpu {

// The forward pass over a ragged batch: begin, run_layer for its layers in order, then logits if
// the last was among them. It cuts each stage into tasks for its threads; activations are fp32.
class Forward {
 public:
  Forward(std::shared_ptr<const Weights> weights, const Kernels& kernels, int threads);

  // Returns the hidden state, [rows][hidden], which the caller fills unless `layers` start at the
  // whole model's first.
  // It is valid until the next begin. A pass that ends with the model's last layer keeps only the
  // rows that need logits.
  float* begin(std::span<const Segment> segments, Range layers);
  void run_layer(int layer);
  std::span<const float> logits();                 // [outputs][vocab]
  std::vector<float> normed(Range outputs) const;  // their hidden states, after the final norm

  // As AttentionMixer's.
  bool kv_is_finite(int segment) const { return attention_.kv_is_finite(segment); }
  bool store_kv(const KvPages::Table& pages, const KvSlab& slab) {
    return attention_.store_kv(pages, slab);
  }

 private:
  void mix(int layer, Projector::Output out);
  void run_mlp(const MlpSpec& spec, int layer, Projector::Output out);

  Batch batch_;
  AttentionMixer attention_;
  LatentAttentionMixer latent_attention_;
  LinearAttentionMixer linear_attention_;
  ShortConvMixer short_conv_;
  Mlps mlps_;
  Experts experts_;
  LayerInputs layer_inputs_;

  int outputs_only_from_ = 0;  // past this layer's KV, only rows that need logits are computed
  Activations branch_, logits_;
};

}  // namespace pd::cpu

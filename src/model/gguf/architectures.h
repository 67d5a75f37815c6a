#pragma once

#include <string_view>
#include <vector>

#include "model/config_rules.h"
#include "model/gguf/gguf.h"
#include "model/gguf/metadata.h"

namespace pd::gguf {

// How the GGUF files of a family say what the model is.
struct Architecture {
  std::string_view name;  // general.architecture
  // Its keys beyond those that all have. A feature's key counts only if it is here.
  std::vector<std::string_view> keys;

  // What it has without saying so.
  bool interleaved = false;  // the rows of each query and key head, so that pairs are neighbours
  int window_period = 0;     // unless the file has a pattern, each period's last layer is full
  int rope_period = 0;       // likewise, each period's last layer has no RoPE
  bool rope_needs_window = false;
  bool local_rope = false;  // windowed layers have a plain RoPE of their own
  bool partial_rope = false;
  bool longrope = false;
  bool yarn_truncate = true;
  bool qkv_bias = false;
  bool out_bias = false;
  bool qk_norm = false;
  bool constant_qk_norm = false;  // its weights are only a factor for the scores
  bool v_norm = false;
  bool v_from_k = false;  // in a layer that has no value matrix
  // What scores are multiplied by, if not by 1 / sqrt(head_dim).
  float (*score_scale)(const ModelSpec&, const AttentionSpec&) = nullptr;
  bool sinks = false;
  bool gated_attention = false;
  Activation activation = Activation::kSilu;
  bool expert_bias = false;
  bool dense_beside_experts = false;
  bool output_norms = false;
  std::optional<float> output_norm_eps;  // if not that of the other norms
  bool layer_scale = false;
  bool embedding_norm = false;
  bool embedding_scale = false;  // by the root of the hidden size
  bool logit_scale_divides = false;
  Hybrid hybrid = Hybrid::kNone;
  bool tiled_heads = false;    // see LinearAttentionSpec::tiled
  bool half_layers = false;    // each is a mixer or a feed-forward, and none has RoPE
  bool norm_by_group = false;  // Mamba's; otherwise it is over all the heads
  bool sigmoid_router = false;
  bool gated_shared_expert = false;

  TensorTable tensors = tensor_names();
};

// Those with recurrent layers or latent attention, and Granite's, which may have either.
std::vector<Architecture> make_hybrid_architectures();

// Throws Error, naming the file's architecture, if it is none of ours.
const Architecture& architecture_of(const Metadata& metadata);

}  // namespace pd::gguf

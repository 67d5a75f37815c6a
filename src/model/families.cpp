#include "model/families.h"

namespace pd {
namespace {

using Windows = ModelFamily::Windows;

TensorPlaces sandwich_norms(TensorPlace::Form form) {
  return {{Role::kMixerNorm, "@input_layernorm.weight", form},
          {Role::kMixerOutputNorm, "@post_attention_layernorm.weight", form},
          {Role::kFeedForwardNorm, "@pre_feedforward_layernorm.weight", form},
          {Role::kFeedForwardOutputNorm, "@post_feedforward_layernorm.weight", form}};
}

ModelFamily gemma4(std::string_view model_type, std::string_view wrapper, std::string_view keys) {
  return {
      .model_type = model_type,
      .wrapper = wrapper,
      .keys = keys,
      .windows = Windows::kPeriodic,
      .last_layer_is_full = true,
      .rope_by_layer_type = true,
      .qk_norm = true,
      .v_norm = true,
      .unscaled_scores = true,
      .output_norms = true,
      .layer_scale = true,
      .embedding_scale = true,
      .tensors = usual_tensors().with({sandwich_norms(TensorPlace::kWhole),
                                       {{Role::kRouter, "@router.proj.weight"}},
                                       fused_experts("@experts.gate_up_proj", "@experts.down_proj"),
                                       experts_under("@experts.*."),
                                       experts_under("@experts.switch_glu.")})};
}

// A role's first place has the name that transformers uses in memory, and random weights take it.
// Then come the names in published files, and those of mlx-lm.
std::vector<ModelFamily> make_families() {
  using enum Role;
  using enum TensorPlace::Form;
  const TensorTable& usual = usual_tensors();
  return {
      {.model_type = "llama", .keys = R"({"max_position_embeddings": 2048})"},

      {.model_type = "mistral",
       .wrapper = "mistral3",
       .keys = R"({"max_position_embeddings": 131072, "sliding_window": 4096})"},

      {.model_type = "ministral3",
       .keys = R"({"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
         "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
         "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
         "sliding_window": null, "llama_4_scaling_beta": null,
         "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
           "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
           "llama_4_scaling_beta": 0.1}})"},

      {.model_type = "mixtral",
       .keys = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072,
         "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "num_local_experts": 8,
         "num_experts_per_tok": 2})",
       .tensors =
           usual.with({{{kRouter, "@mlp.gate.weight"}, {kRouter, "@block_sparse_moe.gate.weight"}},
                       fused_experts("@mlp.experts.gate_up_proj", "@mlp.experts.down_proj"),
                       experts_under("@block_sparse_moe.experts.*.", "w1", "w3", "w2"),
                       experts_under("@block_sparse_moe.switch_mlp.")})},

      {.model_type = "qwen2",
       .keys = R"({"max_position_embeddings": 32768, "use_sliding_window": false,
         "sliding_window": 4096, "max_window_layers": 28})",
       .windows = Windows::kUpper,
       .qkv_bias = true},

      {.model_type = "qwen3",
       .keys = R"({"head_dim": 128, "max_position_embeddings": 32768, "use_sliding_window": false,
         "sliding_window": 4096, "max_window_layers": 28})",
       .windows = Windows::kUpper,
       .qk_norm = true},

      {.model_type = "qwen3_moe",
       .keys = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768,
         "use_sliding_window": false, "sliding_window": 4096, "num_local_experts": 128,
         "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false,
         "decoder_sparse_step": 1, "mlp_only_layers": []})",
       .qk_norm = true,
       .tensors =
           usual.with({fused_experts("@mlp.experts.gate_up_proj", "@mlp.experts.down_proj"),
                       experts_under("@mlp.experts.*."), experts_under("@mlp.switch_mlp.")})},

      {.model_type = "gemma3_text",
       .wrapper = "gemma3",
       .keys = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
         "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
         "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
         "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256,
         "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
         "rope_local_base_freq": 1e4, "final_logit_softcapping": null})",
       .windows = Windows::kPeriodic,
       .rope_by_layer_type = true,
       .qk_norm = true,
       .output_norms = true,
       .embedding_scale = true,
       .tensors = usual.with({sandwich_norms(kPlusOne),
                              {{kQueryNorm, "@self_attn.q_norm.weight", kPlusOne},
                               {kKeyNorm, "@self_attn.k_norm.weight", kPlusOne},
                               {kFinalNorm, "$norm.weight", kPlusOne}}})},

      gemma4("gemma4_text", "gemma4",
             R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
         "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
         "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
         "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
         "sliding_window_pattern": 6, "final_logit_softcapping": null, "global_head_dim": 512,
         "num_global_key_value_heads": null, "per_layer_config": null, "attention_k_eq_v": false,
         "num_kv_shared_layers": 0, "use_double_wide_mlp": false,
         "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":
           {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
         "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
         "enable_moe_block": false, "num_local_experts": null, "num_experts_per_tok": null,
         "moe_intermediate_size": null})"),

      gemma4("gemma4_unified_text", "gemma4_unified",
             R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
         "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
         "head_dim": 256, "max_position_embeddings": 262144, "tie_word_embeddings": true,
         "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 1024,
         "sliding_window_pattern": 6, "final_logit_softcapping": null, "global_head_dim": 512,
         "num_global_key_value_heads": null, "per_layer_config": null, "attention_k_eq_v": false,
         "num_kv_shared_layers": 0, "use_double_wide_mlp": false,
         "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":
           {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})"),

      {.model_type = "phi3",
       .keys = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
         "rms_norm_eps": 1e-5, "sliding_window": null, "partial_rotary_factor": 1})",
       .tensors = usual.with({{{kQuery, "@self_attn.qkv_proj.weight", kFused},
                               {kKey, "@self_attn.qkv_proj.weight", kFused},
                               {kValue, "@self_attn.qkv_proj.weight", kFused},
                               {kGate, "@mlp.gate_up_proj.weight", kFused},
                               {kUp, "@mlp.gate_up_proj.weight", kFused}}})},

      {.model_type = "smollm3",
       .keys = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
         "tie_word_embeddings": true, "use_sliding_window": false, "sliding_window": null,
         "no_rope_layers": null, "no_rope_layer_interval": 4})",
       .windows = Windows::kWithoutRope},

      {.model_type = "muse_glimmer_text",
       .wrapper = "muse_glimmer",
       .keys = R"({"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968,
         "num_hidden_layers": 52, "num_attention_heads": 32, "num_key_value_heads": 2,
         "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
         "hidden_activation": "silu", "post_norm_eps": 1e-8, "sliding_window": 2048,
         "sliding_window_pattern": 4, "layer_rope_theta": null, "qk_scale_factor": 3.87,
         "output_multiplier": 0.19611613513818404, "final_logit_softcapping": 20})",
       .windows = Windows::kPeriodicFromLast,
       .qk_norm = true,
       .gated_attention = true,
       .output_norms = true,
       .embedding_norm = true,
       .tensors = usual.with(
           {sandwich_norms(kPlusOne), {{kQueryNorm, "", kOnes}, {kKeyNorm, "", kOnes}}})},

      {.model_type = "granite",
       .keys = R"({"max_position_embeddings": 2048, "embedding_multiplier": 1,
         "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1})"},

      {.model_type = "granitemoe",
       .keys = R"({"max_position_embeddings": 2048, "embedding_multiplier": 1,
         "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
         "num_local_experts": 8, "num_experts_per_tok": 2})",
       .tensors = usual.with({granite_experts()})},

      {.model_type = "gpt_oss",
       .keys = R"({"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
         "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128,
         "sliding_window_pattern": 2, "num_local_experts": 128, "num_experts_per_tok": 4,
         "swiglu_limit": 7, "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn",
           "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})",
       .windows = Windows::kPeriodic,
       .sinks = true,
       .expert_bias = true,
       .tensors = usual.with({{{kRouter, "@mlp.router.weight"},
                               {kExpertGate, "@mlp.experts.gate_up_proj", kAlternating, true},
                               {kExpertUp, "@mlp.experts.gate_up_proj", kAlternating, true},
                               {kExpertDown, "@mlp.experts.down_proj", kWhole, true},
                               {kExpertGateBias, "@mlp.experts.gate_up_proj_bias", kAlternating},
                               {kExpertUpBias, "@mlp.experts.gate_up_proj_bias", kAlternating},
                               {kExpertDownBias, "@mlp.experts.down_proj_bias"},
                               {kExpertGateBias, "@mlp.experts.gate_proj.bias"},
                               {kExpertUpBias, "@mlp.experts.up_proj.bias"},
                               {kExpertDownBias, "@mlp.experts.down_proj.bias"}},
                              experts_under("@mlp.experts.")})},
  };
}

}  // namespace

TensorPlaces fused_experts(const std::string& gate_up, const std::string& down) {
  return {{Role::kExpertGate, gate_up, TensorPlace::kFused},
          {Role::kExpertUp, gate_up, TensorPlace::kFused},
          {Role::kExpertDown, down}};
}

TensorPlaces experts_under(const std::string& module, const char* gate, const char* up,
                           const char* down) {
  return {{Role::kExpertGate, module + gate + ".weight"},
          {Role::kExpertUp, module + up + ".weight"},
          {Role::kExpertDown, module + down + ".weight"}};
}

TensorPlaces granite_experts() {
  const std::string module = "@block_sparse_moe.";
  TensorPlaces all = {{Role::kRouter, module + "router.weight"},
                      {Role::kRouter, module + "router.layer.weight"}};
  for (const TensorPlaces& some :
       {fused_experts(module + "experts.gate_up_proj", module + "experts.down_proj"),
        fused_experts(module + "input_linear.weight", module + "output_linear.weight"),
        experts_under(module + "switch_mlp.")}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

std::span<const ModelFamily> model_families() {
  static const std::vector<ModelFamily> families = [] {
    std::vector<ModelFamily> all = make_families();
    for (ModelFamily& hybrid : make_hybrid_families()) all.push_back(std::move(hybrid));
    return all;
  }();
  return families;
}

}  // namespace pd

// The families with recurrent layers or latent attention. See families.cpp for the order of places.

#include "model/families.h"

namespace pd {
namespace {

ModelFamily qwen_hybrid(std::string_view model_type, std::string_view wrapper,
                        std::string_view keys, std::initializer_list<TensorPlaces> inputs) {
  using enum Role;
  using enum TensorPlace::Form;
  return {.model_type = model_type,
          .wrapper = wrapper,
          .keys = keys,
          .qk_norm = true,
          .gated_attention = true,
          .hybrid = Hybrid::kDeltaNet,
          .gated_shared_expert = true,
          .tensors =
              usual_tensors()
                  .with(inputs)
                  .with({{{kMixerNorm, "@input_layernorm.weight", kPlusOneUnlessMlx},
                          {kFeedForwardNorm, "@post_attention_layernorm.weight", kPlusOneUnlessMlx},
                          {kQueryNorm, "@self_attn.q_norm.weight", kPlusOneUnlessMlx},
                          {kKeyNorm, "@self_attn.k_norm.weight", kPlusOneUnlessMlx},
                          {kFinalNorm, "$norm.weight", kPlusOneUnlessMlx}},
                         joined_in("@self_attn.q_proj.weight", {kQuery, kAttentionGate}, kByHead),
                         fused_experts("@mlp.experts.gate_up_proj", "@mlp.experts.down_proj"),
                         experts_under("@mlp.experts.*."),
                         experts_under("@mlp.switch_mlp.")})
                  .with_prediction_head("mtp.layers.0.", {})};
}

TensorTable with_mamba(const std::string& module) {
  using enum Role;
  return usual_tensors().with(
      {joined_in(module + "in_proj.weight",
                 {kRecurrentGate, kRecurrentValue, kRecurrentKey, kRecurrentQuery, kStep}),
       {{kConv, module + "conv1d.weight"},
        {kConvBias, module + "conv1d.bias"},
        {kStepBias, module + "dt_bias"},
        {kRate, module + "A_log", TensorPlace::kNegativeExp},
        {kSkip, module + "D"},
        {kRecurrentNorm, module + "norm.weight"},
        {kRecurrentOut, module + "out_proj.weight"}}});
}

TensorTable nemotron_tensors() {
  using enum Role;
  TensorTable table =
      with_mamba("@mixer.").with({{{kEmbedding, "$embeddings.weight"},
                                   {kEmbedding, "$embedding.weight"},
                                   {kFinalNorm, "$norm_f.weight"},
                                   {kMixerNorm, "@norm.weight"},
                                   {kFeedForwardNorm, "@norm.weight"},
                                   {kQuery, "@mixer.q_proj.weight"},
                                   {kKey, "@mixer.k_proj.weight"},
                                   {kValue, "@mixer.v_proj.weight"},
                                   {kAttentionOut, "@mixer.o_proj.weight"},
                                   {kUp, "@mixer.up_proj.weight"},
                                   {kDown, "@mixer.down_proj.weight"},
                                   {kRouter, "@mixer.gate.weight"},
                                   {kChoiceBias, "@mixer.gate.e_score_correction_bias"},
                                   {kSharedUp, "@mixer.shared_experts.up_proj.weight"},
                                   {kSharedDown, "@mixer.shared_experts.down_proj.weight"},
                                   {kExpertUp, "@mixer.experts.up_proj"},
                                   {kExpertDown, "@mixer.experts.down_proj"}},
                                  experts_under("@mixer.experts.*."),
                                  experts_under("@mixer.switch_mlp.", "", "fc1", "fc2")});
  table.prefixes = {"model.", "backbone.", ""};
  return table;
}

ModelFamily lfm2(std::string_view model_type, std::string_view keys) {
  using enum Role;
  return {
      .model_type = model_type,
      .keys = keys,
      .spellings = R"({"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings",
            "block_ff_dim": "intermediate_size", "num_dense_layers": "first_k_dense_replace"})",
      .qk_norm = true,
      .hybrid = Hybrid::kShortConv,
      .sigmoid_router = true,
      .tensors = usual_tensors().with(
          {joined_in("@conv.in_proj.weight", {kRecurrentKey, kRecurrentGate, kRecurrentValue}),
           {{kFinalNorm, "$embedding_norm.weight"},
            {kMixerNorm, "@operator_norm.weight"},
            {kFeedForwardNorm, "@ffn_norm.weight"},
            {kConv, "@conv.conv.weight"},
            {kRecurrentOut, "@conv.out_proj.weight"},
            {kQueryNorm, "@self_attn.q_layernorm.weight"},
            {kKeyNorm, "@self_attn.k_layernorm.weight"},
            {kAttentionOut, "@self_attn.out_proj.weight"},
            {kGate, "@feed_forward.w1.weight"},
            {kUp, "@feed_forward.w3.weight"},
            {kDown, "@feed_forward.w2.weight"},
            {kGate, "@feed_forward.gate_proj.weight"},
            {kUp, "@feed_forward.up_proj.weight"},
            {kDown, "@feed_forward.down_proj.weight"},
            {kRouter, "@feed_forward.gate.weight"},
            {kChoiceBias, "@feed_forward.expert_bias"}},
           fused_experts("@feed_forward.experts.gate_up_proj", "@feed_forward.experts.down_proj"),
           experts_under("@feed_forward.experts.*.", "w1", "w3", "w2"),
           experts_under("@feed_forward.switch_mlp.")})};
}

TensorTable glm_tensors() {
  using enum Role;
  return usual_tensors().with(
      {latent_attention_in("@self_attn.q_b_proj.weight", "@self_attn.q_proj.weight",
                           "@self_attn.kv_a_proj_with_mqa.weight", "@self_attn.kv_b_proj.weight"),
       {{kKeyUp, "@self_attn.embed_q.weight"},
        {kValueUp, "@self_attn.unembed_out.weight"},
        {kSharedGate, "@mlp.shared_experts.gate_proj.weight"},
        {kSharedUp, "@mlp.shared_experts.up_proj.weight"},
        {kSharedDown, "@mlp.shared_experts.down_proj.weight"}},
       fused_experts("@mlp.experts.gate_up_proj", "@mlp.experts.down_proj"),
       experts_under("@mlp.experts.*."),
       experts_under("@mlp.switch_mlp.")});
}

}  // namespace

std::vector<ModelFamily> make_hybrid_families() {
  using enum Role;
  using enum TensorPlace::Form;
  const TensorPlaces qwen35_inputs = joined_in("@linear_attn.in_proj_qkv.weight",
                                               {kRecurrentQuery, kRecurrentKey, kRecurrentValue});
  return {
      qwen_hybrid("qwen3_5_text", "qwen3_5",
                  R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
         "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
         "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
         "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
         "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32})",
                  {qwen35_inputs}),

      qwen_hybrid("qwen3_5_moe_text", "qwen3_5_moe",
                  R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
         "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
         "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
         "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
         "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
         "num_local_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
         "shared_expert_intermediate_size": 512})",
                  {qwen35_inputs}),

      qwen_hybrid(
          "qwen3_next", "",
          R"({"intermediate_size": 5632, "num_key_value_heads": 2, "head_dim": 256,
         "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
         "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
         "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
         "num_local_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
         "shared_expert_intermediate_size": 512, "norm_topk_prob": true, "decoder_sparse_step": 1,
         "mlp_only_layers": []})",
          {joined_in("@linear_attn.in_proj_qkvz.weight",
                     {kRecurrentQuery, kRecurrentKey, kRecurrentValue, kRecurrentGate}, kByHead),
           joined_in("@linear_attn.in_proj_ba.weight", {kStrength, kStep}, kByHead)}),

      {.model_type = "nemotron_h",
       .keys = R"({"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096,
         "rms_norm_eps": 1e-5, "mlp_hidden_act": "relu2", "mamba_num_heads": 128,
         "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4,
         "use_conv_bias": true, "num_local_experts": 8, "num_experts_per_tok": 2,
         "moe_intermediate_size": 7688, "shared_expert_intermediate_size": 7688,
         "n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 1})",
       .spellings = R"({"layer_norm_epsilon": "rms_norm_eps", "layers_block_type": "layer_types",
         "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel",
         "mamba_conv_bias": "use_conv_bias", "mamba_dt_limit": "time_step_limit",
         "mamba_hidden_act": "hidden_act", "n_routed_experts": "num_local_experts",
         "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"})",
       .hybrid = Hybrid::kMamba2,
       .half_layers = true,
       .norm_by_group = true,
       .sigmoid_router = true,
       .tensors = nemotron_tensors()},

      {.model_type = "granitemoehybrid",
       .keys = R"({"max_position_embeddings": 2048, "embedding_multiplier": 1,
         "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
         "position_embedding_type": null, "mamba_num_heads": 128, "mamba_head_dim": "auto",
         "mamba_expand": 2, "n_groups": 1, "ssm_state_size": 256, "conv_kernel": 4,
         "use_conv_bias": true, "num_local_experts": 8, "num_experts_per_tok": 2,
         "shared_expert_intermediate_size": 1024})",
       .spellings = R"({"layers_block_type": "layer_types", "mamba_n_heads": "mamba_num_heads",
         "mamba_d_head": "mamba_head_dim", "mamba_n_groups": "n_groups",
         "mamba_d_state": "ssm_state_size", "mamba_d_conv": "conv_kernel",
         "mamba_conv_bias": "use_conv_bias",
         "shared_intermediate_size": "shared_expert_intermediate_size"})",
       .hybrid = Hybrid::kMamba2,
       .tensors =
           with_mamba("@mamba.").with({granite_experts(),
                                       {{kSharedGate, "@shared_mlp.input_linear.weight", kFused},
                                        {kSharedUp, "@shared_mlp.input_linear.weight", kFused},
                                        {kSharedDown, "@shared_mlp.output_linear.weight"},
                                        {kGate, "@shared_mlp.input_linear.weight", kFused},
                                        {kUp, "@shared_mlp.input_linear.weight", kFused},
                                        {kDown, "@shared_mlp.output_linear.weight"},
                                        {kGate, "@mlp.gate_proj.weight"},
                                        {kUp, "@mlp.up_proj.weight"},
                                        {kDown, "@mlp.down_proj.weight"}}})},

      lfm2("lfm2", R"({"intermediate_size": 12288, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
         "max_position_embeddings": 128000, "rope_theta": 1e6, "tie_word_embeddings": true,
         "conv_L_cache": 3, "full_attn_idxs": null, "block_auto_adjust_ff_dim": true,
         "block_ffn_dim_multiplier": 1, "block_multiple_of": 256})"),

      lfm2("lfm2_moe", R"({"intermediate_size": 7168, "num_key_value_heads": 8,
         "rms_norm_eps": 1e-5, "max_position_embeddings": 128000, "rope_theta": 1e6,
         "tie_word_embeddings": true, "conv_L_cache": 3, "first_k_dense_replace": 2,
         "num_local_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792,
         "use_expert_bias": true, "norm_topk_prob": true, "routed_scaling_factor": 1})"),

      {.model_type = "glm4_moe_lite",
       .keys = R"({"intermediate_size": 10240, "max_position_embeddings": 202752,
         "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
         "qk_nope_head_dim": 192, "v_head_dim": 256, "rope_interleave": true,
         "first_k_dense_replace": 1, "mlp_layer_types": null, "num_local_experts": 64,
         "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_shared_experts": 1,
         "norm_topk_prob": true, "routed_scaling_factor": 1.8})",
       .spellings = R"({"n_routed_experts": "num_local_experts"})",
       .hybrid = Hybrid::kLatentAttention,
       .sigmoid_router = true,
       .tensors = glm_tensors()},
  };
}

}  // namespace pd

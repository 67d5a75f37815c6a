#include "model/gguf/architectures.h"

namespace pd::gguf {
namespace {

// Its tensors tell what each layer is, so the keys that say so are idle.
std::vector<std::string_view> with_ssm_keys(std::vector<std::string_view> keys) {
  keys.insert(keys.end(), {"ssm.conv_kernel", "ssm.group_count", "ssm.inner_size", "ssm.state_size",
                           "ssm.time_step_rank", "expert_count", "expert_used_count",
                           "expert_shared_feed_forward_length"});
  return keys;
}

TensorTable mamba_names() {
  using enum Role;
  return tensor_names().with({joined_in(
      "@ssm_in.weight", {kRecurrentGate, kRecurrentValue, kRecurrentKey, kRecurrentQuery, kStep})});
}

// A Granite 4 without Mamba layers is converted to one of the older architectures, keys and all.
Architecture granite(std::string_view name, Hybrid hybrid) {
  return {.name = name,
          .keys = with_ssm_keys({"attention.scale", "embedding_scale", "residual_scale",
                                 "logit_scale", "rope.scaling.finetuned"}),
          .interleaved = true,
          .logit_scale_divides = true,
          .hybrid = hybrid,
          .tensors = mamba_names()};
}

Architecture qwen_hybrid(std::string_view name, bool tiled_heads) {
  using enum Role;
  using enum TensorPlace::Form;
  const std::initializer_list<Role> inputs = {kRecurrentQuery, kRecurrentKey, kRecurrentValue,
                                              kRecurrentGate};
  return {.name = name,
          .keys = with_ssm_keys({"attention.recurrent_layers", "full_attention_interval",
                                 "expert_feed_forward_length", "nextn_predict_layers",
                                 "rope.dimension_sections"}),
          .partial_rope = true,
          .qk_norm = true,
          .gated_attention = true,
          .hybrid = Hybrid::kDeltaNet,
          .tiled_heads = tiled_heads,
          .gated_shared_expert = true,
          .tensors = tensor_names()
                         .with({{{kFeedForwardNorm, "@post_attention_norm.weight"},
                                 {kKey, "@attn_k.weight"},
                                 {kValue, "@attn_v.weight"},
                                 {kRecurrentGate, "@attn_gate.weight"},
                                 {kStrength, "@ssm_beta.weight"},
                                 {kStep, "@ssm_alpha.weight"}},
                                joined_in("@attn_q.weight", {kQuery, kAttentionGate}, kByHead),
                                joined_in("@attn_qkv.weight", {kQuery, kAttentionGate}, kByHead),
                                joined_in("@attn_qkv.weight", {kKey, kValue, kRecurrentQuery,
                                                               kRecurrentKey, kRecurrentValue}),
                                joined_in("@attn_qkv_gate.weight", inputs),
                                joined_in("@ssm_in.weight", inputs, kByHead),
                                joined_in("@ssm_beta_alpha.weight", {kStrength, kStep}),
                                joined_in("@ssm_ba.weight", {kStrength, kStep}, kByHead)})
                         .with_prediction_head(
                             "blk.{}.", {{kJoin, "@nextn.eh_proj.weight"},
                                         {kJoinEmbeddingNorm, "@nextn.enorm.weight"},
                                         {kJoinHiddenNorm, "@nextn.hnorm.weight"},
                                         {kPredictionNorm, "@nextn.shared_head_norm.weight"}})};
}

Architecture nemotron(std::string_view name) {
  return {.name = name,
          .keys = with_ssm_keys({"expert_feed_forward_length", "expert_group_count",
                                 "expert_group_used_count", "expert_shared_count",
                                 "expert_weights_norm", "expert_weights_scale",
                                 "nextn_predict_layers"}),
          .interleaved = true,
          .activation = Activation::kSquaredRelu,
          .hybrid = Hybrid::kMamba2,
          .half_layers = true,
          .norm_by_group = true,
          .sigmoid_router = true,
          .tensors = mamba_names().with({{{Role::kFeedForwardNorm, "@attn_norm.weight"}}})};
}

Architecture lfm2(std::string_view name) {
  using enum Role;
  return {.name = name,
          .keys = {"shortconv.l_cache", "expert_count", "expert_used_count",
                   "expert_feed_forward_length", "expert_gating_func", "leading_dense_block_count"},
          .qk_norm = true,
          .hybrid = Hybrid::kShortConv,
          .sigmoid_router = true,
          .tensors =
              tensor_names().with({{{kFinalNorm, "token_embd_norm.weight"},
                                    {kFinalNorm, "output_norm.weight"},
                                    {kConv, "@shortconv.conv.weight"},
                                    {kRecurrentOut, "@shortconv.out_proj.weight"}},
                                   joined_in("@shortconv.in_proj.weight",
                                             {kRecurrentKey, kRecurrentGate, kRecurrentValue})})};
}

Architecture deepseek2() {
  using enum Role;
  return {.name = "deepseek2",
          .keys = {"attention.q_lora_rank", "expert_count", "expert_used_count",
                   "expert_feed_forward_length", "expert_gating_func", "expert_group_count",
                   "expert_group_used_count", "expert_shared_count", "expert_weights_norm",
                   "expert_weights_scale", "leading_dense_block_count", "nextn_predict_layers"},
          .hybrid = Hybrid::kLatentAttention,
          .sigmoid_router = true,
          .tensors = tensor_names().with(
              {{{kQueryDown, "@attn_q_a.weight"},
                {kQueryDownNorm, "@attn_q_a_norm.weight"},
                {kLatentNorm, "@attn_kv_a_norm.weight"}},
               latent_attention_in("@attn_q_b.weight", "@attn_q.weight", "@attn_kv_a_mqa.weight",
                                   "@attn_kv_b.weight"),
               {{kKeyUp, "@attn_k_b.weight"}, {kValueUp, "@attn_v_b.weight"}}})};
}

}  // namespace

std::vector<Architecture> make_hybrid_architectures() {
  return {granite("granite", Hybrid::kNone),
          granite("granitemoe", Hybrid::kNone),
          granite("granitehybrid", Hybrid::kMamba2),
          qwen_hybrid("qwen35", true),
          qwen_hybrid("qwen35moe", true),
          qwen_hybrid("qwen3next", false),
          nemotron("nemotron_h"),
          nemotron("nemotron_h_moe"),
          lfm2("lfm2"),
          lfm2("lfm2moe"),
          deepseek2()};
}

}  // namespace pd::gguf

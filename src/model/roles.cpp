#include "model/roles.h"

#include <fmt/format.h>

#include <algorithm>

namespace pd {

TensorTable TensorTable::with(std::initializer_list<TensorPlaces> own) const {
  TensorTable table = *this;
  for (const TensorPlaces& some : own) {
    std::erase_if(table.places, [&](const TensorPlace& place) {
      return std::ranges::count(some, place.role, &TensorPlace::role) > 0;
    });
  }
  for (const TensorPlaces& some : own) {
    table.places.insert(table.places.end(), some.begin(), some.end());
  }
  return table;
}

TensorTable TensorTable::with_prediction_head(std::string layer, const TensorPlaces& own) const {
  TensorTable table = with({own});
  table.prediction_layer = std::move(layer);
  return table;
}

const TensorTable& usual_tensors() {
  using enum Role;
  static const TensorTable table = {
      .prefixes = {"model.", "model.language_model.", "language_model.model.", "",
                   "language_model."},
      .layer_prefix = "layers.",
      .places = {{kEmbedding, "$embed_tokens.weight"},
                 {kFinalNorm, "$norm.weight"},
                 {kHead, "lm_head.weight"},
                 {kHead, "language_model.lm_head.weight"},
                 {kMixerNorm, "@input_layernorm.weight"},
                 {kMixerOutputNorm, "@post_self_attn_layernorm.weight"},
                 {kFeedForwardNorm, "@post_attention_layernorm.weight"},
                 {kFeedForwardOutputNorm, "@post_feedforward_layernorm.weight"},
                 {kLayerScale, "@layer_scalar"},
                 {kQuery, "@self_attn.q_proj.weight"},
                 {kKey, "@self_attn.k_proj.weight"},
                 {kValue, "@self_attn.v_proj.weight"},
                 {kQueryBias, "@self_attn.q_proj.bias"},
                 {kKeyBias, "@self_attn.k_proj.bias"},
                 {kValueBias, "@self_attn.v_proj.bias"},
                 {kQueryNorm, "@self_attn.q_norm.weight"},
                 {kKeyNorm, "@self_attn.k_norm.weight"},
                 {kSinks, "@self_attn.sinks"},
                 {kAttentionGate, "@self_attn.gate_proj.weight"},
                 {kAttentionOut, "@self_attn.o_proj.weight"},
                 {kAttentionOutBias, "@self_attn.o_proj.bias"},
                 {kQueryDown, "@self_attn.q_a_proj.weight"},
                 {kQueryDownNorm, "@self_attn.q_a_layernorm.weight"},
                 {kQueryPlain, "@self_attn.q_plain.weight"},
                 {kQueryRope, "@self_attn.q_rope.weight"},
                 {kLatent, "@self_attn.latent.weight"},
                 {kLatentNorm, "@self_attn.kv_a_layernorm.weight"},
                 {kKeyRope, "@self_attn.k_rope.weight"},
                 {kKeyUp, "@self_attn.embed_q.weight"},
                 {kValueUp, "@self_attn.unembed_out.weight"},
                 {kRecurrentQuery, "@linear_attn.in_proj_q.weight"},
                 {kRecurrentKey, "@linear_attn.in_proj_k.weight"},
                 {kRecurrentValue, "@linear_attn.in_proj_v.weight"},
                 {kRecurrentGate, "@linear_attn.in_proj_z.weight"},
                 {kStep, "@linear_attn.in_proj_a.weight"},
                 {kStrength, "@linear_attn.in_proj_b.weight"},
                 {kConv, "@linear_attn.conv1d.weight"},
                 {kConvBias, "@linear_attn.conv1d.bias"},
                 {kStepBias, "@linear_attn.dt_bias"},
                 {kRate, "@linear_attn.A_log", TensorPlace::kNegativeExp},
                 {kSkip, "@linear_attn.D"},
                 {kRecurrentNorm, "@linear_attn.norm.weight"},
                 {kRecurrentOut, "@linear_attn.out_proj.weight"},
                 {kGate, "@mlp.gate_proj.weight"},
                 {kUp, "@mlp.up_proj.weight"},
                 {kDown, "@mlp.down_proj.weight"},
                 {kRouter, "@mlp.gate.weight"},
                 {kRouterBias, "@mlp.router.bias"},
                 {kExpertGate, "@mlp.experts.gate_proj.weight"},
                 {kExpertUp, "@mlp.experts.up_proj.weight"},
                 {kExpertDown, "@mlp.experts.down_proj.weight"},
                 {kExpertGateBias, "@mlp.experts.gate_proj.bias"},
                 {kExpertUpBias, "@mlp.experts.up_proj.bias"},
                 {kExpertDownBias, "@mlp.experts.down_proj.bias"},
                 {kChoiceBias, "@mlp.gate.e_score_correction_bias"},
                 {kSharedGate, "@mlp.shared_expert.gate_proj.weight"},
                 {kSharedUp, "@mlp.shared_expert.up_proj.weight"},
                 {kSharedDown, "@mlp.shared_expert.down_proj.weight"},
                 {kSharedExpertGate, "@mlp.shared_expert_gate.weight"},
                 {kRouterNorm, "@router.scale"},
                 {kExpertScales, "@router.per_expert_scale"},
                 {kExpertsNorm, "@pre_feedforward_layernorm_2.weight"},
                 {kExpertsOutputNorm, "@post_feedforward_layernorm_2.weight"},
                 {kDenseOutputNorm, "@post_feedforward_layernorm_1.weight"},
                 {kInputTable, "$embed_tokens_per_layer.weight"},
                 {kInputProjection, "$per_layer_model_projection.weight", TensorPlace::kFused},
                 {kInputNorm, "$per_layer_projection_norm.weight"},
                 {kInputGate, "@per_layer_input_gate.weight"},
                 {kInputOut, "@per_layer_projection.weight"},
                 {kInputOutNorm, "@post_per_layer_input_norm.weight"},
                 {kJoin, "mtp.fc.weight"},
                 {kJoinEmbeddingNorm, "mtp.pre_fc_norm_embedding.weight", TensorPlace::kPlusOne},
                 {kJoinHiddenNorm, "mtp.pre_fc_norm_hidden.weight", TensorPlace::kPlusOne},
                 {kPredictionNorm, "mtp.norm.weight", TensorPlace::kPlusOne}}};
  return table;
}

TensorPlaces joined_in(const std::string& name, std::initializer_list<Role> roles,
                       TensorPlace::Form form) {
  TensorPlaces places;
  for (const Role role : roles) places.push_back({role, name, form});
  return places;
}

std::string usual_name(Role role, int layer) {
  const std::string& name =
      std::ranges::find(usual_tensors().places, role, &TensorPlace::role)->name;
  if (name.starts_with('@')) return fmt::format("model.layers.{}.{}", layer, name.substr(1));
  return name.starts_with('$') ? "model." + name.substr(1) : name;
}

}  // namespace pd

#include "model/gguf/gguf.h"

namespace pd::gguf {

const TensorTable& tensor_names() {
  using enum Role;
  using enum TensorPlace::Form;
  static const TensorTable table = {
      .prefixes = {""},
      .layer_prefix = "blk.",
      .places = {{kEmbedding, "token_embd.weight"},
                 {kFinalNorm, "output_norm.weight"},
                 {kHead, "output.weight"},
                 {kMixerNorm, "@attn_norm.weight"},
                 {kMixerOutputNorm, "@post_attention_norm.weight"},
                 {kFeedForwardNorm, "@ffn_norm.weight"},
                 {kFeedForwardOutputNorm, "@post_ffw_norm.weight"},
                 {kLayerScale, "@layer_output_scale.weight"},
                 {kQuery, "@attn_q.weight"},
                 {kKey, "@attn_k.weight"},
                 {kValue, "@attn_v.weight"},
                 {kQueryBias, "@attn_q.bias"},
                 {kKeyBias, "@attn_k.bias"},
                 {kValueBias, "@attn_v.bias"},
                 {kQueryNorm, "@attn_q_norm.weight"},
                 {kKeyNorm, "@attn_k_norm.weight"},
                 {kSinks, "@attn_sinks.weight"},
                 {kAttentionGate, "@attn_gate.weight"},
                 {kAttentionOut, "@attn_output.weight"},
                 {kAttentionOutBias, "@attn_output.bias"},
                 {kGate, "@ffn_gate.weight"},
                 {kUp, "@ffn_up.weight"},
                 {kDown, "@ffn_down.weight"},
                 {kRouter, "@ffn_gate_inp.weight"},
                 {kRouterBias, "@ffn_gate_inp.bias"},
                 {kExpertGate, "@ffn_gate_exps.weight"},
                 {kExpertUp, "@ffn_up_exps.weight"},
                 {kExpertDown, "@ffn_down_exps.weight"},
                 {kExpertGateBias, "@ffn_gate_exps.bias"},
                 {kExpertUpBias, "@ffn_up_exps.bias"},
                 {kExpertDownBias, "@ffn_down_exps.bias"},
                 {kRouterNorm, "@ffn_gate_inp.scale"},
                 {kExpertScales, "@ffn_down_exps.scale"},
                 {kExpertsNorm, "@pre_ffw_norm_2.weight"},
                 {kExpertsOutputNorm, "@post_ffw_norm_2.weight"},
                 {kDenseOutputNorm, "@post_ffw_norm_1.weight"},
                 {kInputTable, "per_layer_token_embd.weight"},
                 {kInputProjection, "per_layer_model_proj.weight", kFused},
                 {kInputNorm, "per_layer_proj_norm.weight"},
                 {kInputGate, "@inp_gate.weight"},
                 {kInputOut, "@proj.weight"},
                 {kInputOutNorm, "@post_norm.weight"},
                 // A converter may be asked to merge these.
                 {kQuery, "@attn_qkv.weight", kFused},
                 {kKey, "@attn_qkv.weight", kFused},
                 {kValue, "@attn_qkv.weight", kFused},
                 {kQueryBias, "@attn_qkv.bias", kFused},
                 {kKeyBias, "@attn_qkv.bias", kFused},
                 {kValueBias, "@attn_qkv.bias", kFused},
                 {kExpertGate, "@ffn_gate_up_exps.weight", kFused},
                 {kExpertUp, "@ffn_gate_up_exps.weight", kFused},
                 // The first files of Mixtral have a tensor for each expert.
                 {kExpertGate, "@ffn_gate.*.weight"},
                 {kExpertUp, "@ffn_up.*.weight"},
                 {kExpertDown, "@ffn_down.*.weight"}}};
  return table;
}

}  // namespace pd::gguf

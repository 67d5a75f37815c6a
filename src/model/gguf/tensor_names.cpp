#include "model/gguf/gguf.h"

namespace pd::gguf {

const TensorTable& tensor_names() {
  using enum Role;
  static const TensorTable table = {.prefixes = {""},
                                    .layer_prefix = "blk.",
                                    .places = {{kEmbedding, "token_embd.weight"},
                                               {kFinalNorm, "output_norm.weight"},
                                               {kHead, "output.weight"},
                                               {kMixerNorm, "@attn_norm.weight"},
                                               {kQuery, "@attn_q.weight"},
                                               {kKey, "@attn_k.weight"},
                                               {kValue, "@attn_v.weight"},
                                               {kQueryBias, "@attn_q.bias"},
                                               {kKeyBias, "@attn_k.bias"},
                                               {kValueBias, "@attn_v.bias"},
                                               {kQueryNorm, "@attn_q_norm.weight"},
                                               {kKeyNorm, "@attn_k_norm.weight"},
                                               {kAttentionOut, "@attn_output.weight"},
                                               {kFeedForwardNorm, "@ffn_norm.weight"},
                                               {kGate, "@ffn_gate.weight"},
                                               {kUp, "@ffn_up.weight"},
                                               {kDown, "@ffn_down.weight"}}};
  return table;
}

}  // namespace pd::gguf

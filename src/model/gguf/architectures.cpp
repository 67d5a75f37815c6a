#include "model/gguf/architectures.h"

#include <cmath>

namespace pd::gguf {
namespace {

// No key tells that the 27B divides by the root of hidden / heads. llama.cpp knows that model by
// its layers, and one that has been pruned keeps its widths.
float gemma3_score_scale(const ModelSpec& spec, const AttentionSpec& attention) {
  const bool is_27b = spec.layer_count() == 62 || (spec.hidden == 5376 && attention.heads == 32);
  const auto share = static_cast<float>(spec.hidden) / static_cast<float>(attention.heads);
  return 1 / std::sqrt(is_27b ? share : static_cast<float>(attention.head_dim));
}

// Converters have already added 1 to the norms that a folder stores without it.
std::vector<Architecture> make_architectures() {
  using enum Role;
  using enum TensorPlace::Form;
  const TensorTable& usual = tensor_names();
  return {
      {.name = "llama",
       .keys = {"expert_count", "expert_used_count", "rope.scaling.yarn_log_multiplier"},
       .interleaved = true},

      {.name = "mistral3",
       .keys = {"attention.temperature_scale", "rope.scaling.yarn_log_multiplier"},
       .interleaved = true},

      {.name = "qwen2", .qkv_bias = true},

      {.name = "qwen3", .qk_norm = true},

      {.name = "qwen3moe",
       .keys = {"expert_count", "expert_used_count", "expert_feed_forward_length"},
       .qk_norm = true},

      {.name = "gemma3",
       .keys = {"final_logit_softcapping"},
       .window_period = 6,
       .local_rope = true,
       .qk_norm = true,
       .score_scale = gemma3_score_scale,
       .activation = Activation::kGelu,
       .output_norms = true,
       .embedding_scale = true},

      {.name = "gemma4",
       .keys = {"final_logit_softcapping", "attention.shared_kv_layers",
                "embedding_length_per_layer_input", "expert_count", "expert_used_count",
                "expert_feed_forward_length"},
       .window_period = 6,
       .local_rope = true,
       .qk_norm = true,
       .v_norm = true,
       .v_from_k = true,
       .score_scale = [](const ModelSpec&, const AttentionSpec&) { return 1.0F; },
       .activation = Activation::kGelu,
       .dense_beside_experts = true,
       .output_norms = true,
       .layer_scale = true,
       .embedding_scale = true},

      {.name = "phi3",
       .partial_rope = true,
       .longrope = true,
       .tensors =
           usual.with({{{kGate, "@ffn_up.weight", kFused}, {kUp, "@ffn_up.weight", kFused}}})},

      {.name = "smollm3",
       .keys = {"attention.rope_pattern"},
       .interleaved = true,
       .rope_period = 4},

      {.name = "muse-glimmer",
       .keys = {"final_logit_softcapping", "logit_scale"},
       .interleaved = true,
       .window_period = 4,
       .rope_needs_window = true,
       .qk_norm = true,
       .constant_qk_norm = true,
       .gated_attention = true,
       .output_norms = true,
       .output_norm_eps = 1e-8F,
       .embedding_norm = true,
       .tensors = usual.with({{{kQueryNorm, "", kOnes}, {kKeyNorm, "", kOnes}}})},

      {.name = "gpt-oss",
       .keys = {"expert_count", "expert_used_count", "expert_feed_forward_length"},
       .window_period = 2,
       .yarn_truncate = false,
       .qkv_bias = true,
       .out_bias = true,
       .sinks = true,
       .activation = Activation::kClampedSilu,
       .expert_bias = true,
       .tensors = usual.with({{{kFeedForwardNorm, "@post_attention_norm.weight"}}})},
  };
}

}  // namespace

const Architecture& architecture_of(const Metadata& metadata) {
  static const std::vector<Architecture> architectures = [] {
    std::vector<Architecture> all = make_architectures();
    for (Architecture& hybrid : make_hybrid_architectures()) all.push_back(std::move(hybrid));
    return all;
  }();
  const std::string_view name = metadata.text("general.architecture").value_or("");
  std::string known;
  for (const Architecture& architecture : architectures) {
    if (architecture.name == name) return architecture;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", architecture.name);
  }
  metadata.refuse("the architecture " + excerpt(name), "use a model of one of " + known);
}

}  // namespace pd::gguf

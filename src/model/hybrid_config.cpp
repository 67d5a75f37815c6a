#include "model/hybrid_config.h"

#include <cmath>

#include "model/config_rules.h"

namespace pd {
namespace {

enum class LayerType { kAttention, kRecurrent, kFeedForward };

LayerType type_of_layer(const FamilyKeys& keys, int layer) {
  using enum LayerType;
  if (const Json* types = keys.by_layer("layer_types")) {
    const Json& type = (*types)[layer];
    if (type == "full_attention" || type == "attention") return kAttention;
    if (type == "linear_attention" || type == "mamba" || type == "conv") return kRecurrent;
    if (keys.family().half_layers && (type == "moe" || type == "mlp")) return kFeedForward;
    keys.reject("layer_types", "a list of full_attention and linear_attention or conv");
  }
  if (constexpr const char* kInterval = "full_attention_interval"; keys.uses(kInterval)) {
    return (layer + 1) % keys.integer(kInterval, 1, kMaxCount) == 0 ? kAttention : kRecurrent;
  }
  if (constexpr const char* kList = "full_attn_idxs"; keys.knows(kList)) {
    return !keys.find(kList) || keys.lists(kList, layer) ? kAttention : kRecurrent;
  }
  return kRecurrent;
}

// The keys that give its sizes.
struct LinearKeys {
  const char* heads;
  const char* key_heads;
  const char* key_dim;
  const char* taps;
};

LinearAttentionSpec read_linear_attention(const FamilyKeys& keys, const LinearKeys& names) {
  keys.allow_only("hidden_act", {"silu", "swish"});
  const LinearAttentionSpec spec = {
      .heads = keys.integer(names.heads, 1, kMaxCount),
      .key_heads = keys.integer(names.key_heads, 1, kMaxCount),
      .key_dim = keys.integer(names.key_dim, 1, LinearAttentionSpec::kMaxDim),
      .taps = keys.integer(names.taps, 2, ConvSpec::kMaxTaps),
      .norm_eps = static_cast<float>(keys.number("rms_norm_eps", 0, 1, 1e-6))};
  if (spec.heads % spec.key_heads != 0) {
    keys.reject(names.key_heads, "a divisor of the number of heads");
  }
  return spec;
}

LinearAttentionSpec read_delta_net(const FamilyKeys& keys) {
  keys.allow_only("attn_output_gate", {true});
  keys.allow_only("output_gate_type", {"silu", "swish"});
  LinearAttentionSpec spec =
      read_linear_attention(keys, {"linear_num_value_heads", "linear_num_key_heads",
                                   "linear_key_head_dim", "linear_conv_kernel_dim"});
  spec.value_dim = keys.integer("linear_value_head_dim", 1, LinearAttentionSpec::kMaxDim);
  spec.norm_size = spec.value_dim;
  return spec;
}

// transformers spells the upper one as an object, or as Infinity, which is read as a huge number.
void refuse_step_limits(const FamilyKeys& keys) {
  const Json* limits = keys.find("time_step_limit");
  if (!limits) return;
  if (limits->is_array() && limits->size() == 2 && limits->front() == 0) {
    const Json& upper = limits->back();
    if (!upper.is_number() || upper >= 1e6) return;
  }
  keys.refuse("a time_step_limit other than 0 and infinity", kOtherModel);
}

LinearAttentionSpec read_mamba2(const FamilyKeys& keys) {
  refuse_step_limits(keys);
  LinearAttentionSpec spec =
      read_linear_attention(keys, {"mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel"});
  spec.rule = LinearAttentionSpec::Rule::kMamba2;
  constexpr const char* kDim = "mamba_head_dim";
  if (keys.knows("mamba_expand")) {
    const int width =
        keys.integer("mamba_expand", 1, kMaxCount) * keys.integer("hidden_size", 1, kMaxWidth);
    spec.value_dim = width / spec.heads;
    if (width % spec.heads != 0 || spec.value_dim > LinearAttentionSpec::kMaxDim) {
      keys.reject("mamba_expand", fmt::format("such that heads have a whole size of up to {}",
                                              LinearAttentionSpec::kMaxDim));
    }
    keys.allow_only(kDim, {spec.value_dim, "auto"});
  } else {
    spec.value_dim = keys.integer(kDim, 1, LinearAttentionSpec::kMaxDim);
  }
  spec.norm_size = spec.v_dim() / (keys.family().norm_by_group ? spec.key_heads : 1);
  return spec;
}

LatentAttentionSpec read_latent_attention(const FamilyKeys& keys, RopeReader& ropes) {
  const auto even = [&](const char* key) {
    const int size = keys.integer(key, 2, ModelSpec::kMaxHeadDim);
    if (size % 2 != 0) keys.reject(key, "an even number");
    return size;
  };
  LatentAttentionSpec spec = {
      .heads = keys.integer("num_attention_heads", 1, kMaxCount),
      .q_rank = keys.count("q_lora_rank", kMaxWidth),
      .latent = even("kv_lora_rank"),
      .rope_dim = even("qk_rope_head_dim"),
      .plain_dim = keys.integer("qk_nope_head_dim", 1, ModelSpec::kMaxHeadDim),
      .value_dim = keys.integer("v_head_dim", 1, ModelSpec::kMaxHeadDim)};
  if (spec.row_dim() > ModelSpec::kMaxHeadDim) {
    keys.reject("kv_lora_rank",
                fmt::format("at most {} less qk_rope_head_dim", ModelSpec::kMaxHeadDim));
  }
  spec.rope = ropes.add(spec.rope_dim, false);
  spec.score_scale =
      ropes.score_gain() / std::sqrt(static_cast<float>(spec.plain_dim + spec.rope_dim));
  return spec;
}

}  // namespace

std::optional<Mixer> read_other_mixer(const FamilyKeys& keys, int layer, RopeReader& ropes) {
  using enum Hybrid;
  const Hybrid hybrid = keys.family().hybrid;
  if (hybrid == kNone) return {};
  if (hybrid == kLatentAttention) return read_latent_attention(keys, ropes);
  const LayerType type = type_of_layer(keys, layer);
  if (type == LayerType::kAttention) return {};
  if (type == LayerType::kFeedForward) return Absent();
  if (hybrid == kDeltaNet) return read_delta_net(keys);
  if (hybrid == kMamba2) return read_mamba2(keys);
  return ShortConvSpec{{keys.integer("hidden_size", 1, kMaxWidth),
                        keys.integer("conv_L_cache", 2, ConvSpec::kMaxTaps)}};
}

TensorTable tensors_for(const FamilyKeys& keys) {
  TensorTable table = keys.family().tensors;
  for (const auto& [key, role] : {std::pair("use_conv_bias", Role::kConvBias),
                                  std::pair("use_expert_bias", Role::kChoiceBias)}) {
    if (keys.uses(key) && !keys.flag(key)) table = table.with({{{role, "", TensorPlace::kZeros}}});
  }
  for (TensorPlace& place : table.places)
    place.paired = place.paired && keys.is_on("rope_interleave");
  return table;
}

}  // namespace pd

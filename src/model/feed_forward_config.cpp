#include "model/feed_forward_config.h"

#include "model/config_rules.h"

namespace pd {
namespace {

constexpr const char* kSharedWidth = "shared_expert_intermediate_size";

bool has_experts(const FamilyKeys& keys, int layer) {
  if (keys.knows("enable_moe_block")) return keys.is_on("enable_moe_block");
  if (keys.family().half_layers) return keys.by_layer("layer_types")->at(layer) == "moe";
  if (keys.uses("mlp_layer_types")) {
    const Json& type = keys.by_layer("mlp_layer_types")->at(layer);
    if (type != "dense" && type != "sparse")
      keys.reject("mlp_layer_types", "a list of dense and sparse");
    return type == "sparse";
  }
  if (keys.uses("mlp_only_layers")) {
    return !keys.lists("mlp_only_layers", layer) &&
           keys.count("num_local_experts", kMaxCount) > 0 &&
           (layer + 1) % keys.integer("decoder_sparse_step", 1, kMaxCount) == 0;
  }
  if (keys.knows("mamba_expand")) return keys.count("num_local_experts", kMaxCount) > 0;
  return keys.knows("num_local_experts") && layer >= keys.count("first_k_dense_replace", kMaxCount);
}

int dense_width(const FamilyKeys& keys) {
  // Without experts, Granite's hybrids have only the shared one.
  int width =
      keys.integer(keys.knows("mamba_expand") ? kSharedWidth : "intermediate_size", 1, kMaxWidth);
  if (!keys.is_on("block_auto_adjust_ff_dim")) return width;
  width = 2 * width / 3;
  if (constexpr const char* kFactor = "block_ffn_dim_multiplier"; keys.find(kFactor)) {
    width = round_up(static_cast<int>(width * keys.number(kFactor, 0, 1e3)),
                     keys.integer("block_multiple_of", 1, kMaxWidth));
  }
  if (width < 1 || width > kMaxWidth) {
    keys.reject("intermediate_size", fmt::format("from 1 to {} once it is adjusted", kMaxWidth));
  }
  return width;
}

void read_sigmoid_router(const FamilyKeys& keys, ExpertsSpec& experts) {
  keys.allow_only("scoring_func", {"sigmoid"});
  keys.allow_only("moe_layer_freq", {1});
  const int groups = keys.integer("n_group", 0, kMaxCount, 1);
  if (keys.integer("topk_group", 0, kMaxCount, 1) < groups) {
    keys.refuse("a choice among groups of experts (n_group, topk_group)", kOtherModel);
  }
  experts.sigmoid = true;
  experts.scale = keys.factor("routed_scaling_factor");
}

ExpertsSpec read_experts(const FamilyKeys& keys) {
  const char* width =
      keys.knows("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size";
  ExpertsSpec experts;
  experts.count = keys.integer("num_local_experts", 1, kMaxCount);
  experts.chosen = keys.integer("num_experts_per_tok", 1, experts.count);
  experts.each = {keys.integer(width, 1, kMaxExpertWidth), read_activation(keys)};
  experts.normalised = !keys.uses("norm_topk_prob") || keys.flag("norm_topk_prob");
  experts.bias = keys.family().expert_bias;
  if (keys.family().sigmoid_router) read_sigmoid_router(keys, experts);
  const int shared =
      keys.knows(kSharedWidth)
          ? keys.count(kSharedWidth, kMaxWidth)
          : experts.each.width * keys.count("n_shared_experts", kMaxWidth / experts.each.width);
  if (shared > 0) {
    experts.shared = {shared, experts.each.activation};
    experts.shared_gated = keys.family().gated_shared_expert;
  }
  return experts;
}

}  // namespace

Activation read_activation(const FamilyKeys& keys) {
  if (keys.uses("swiglu_limit")) {
    if (keys.factor("swiglu_limit") == kClampedSiluLimit) return Activation::kClampedSilu;
    keys.refuse(fmt::format("a swiglu_limit other than {}", kClampedSiluLimit), kOtherModel);
  }
  if (keys.uses("mlp_hidden_act")) {
    keys.allow_only("mlp_hidden_act", {"relu2"});
    return Activation::kSquaredRelu;
  }
  const char* key = keys.uses("hidden_activation") ? "hidden_activation" : "hidden_act";
  const std::string name = keys.text(key, "silu");
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGelu;
  keys.refuse(fmt::format("{} {:?}", key, name), kOtherModel);
}

FeedForward read_feed_forward(const FamilyKeys& keys, int layer, bool shares_kv) {
  if (keys.family().half_layers) {
    const Json& type = keys.by_layer("layer_types")->at(layer);
    if (type != "moe" && type != "mlp") return Absent();
  }
  const auto dense = [&] {
    const int times = shares_kv && keys.is_on("use_double_wide_mlp") ? 2 : 1;
    return MlpSpec{times * dense_width(keys), read_activation(keys)};
  };
  if (!has_experts(keys, layer)) return dense();
  ExpertsSpec experts = read_experts(keys);
  if (keys.is_on("enable_moe_block")) experts.dense = dense();
  return experts;
}

}  // namespace pd

#include "model/family_config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "model/config_rules.h"
#include "model/family_keys.h"
#include "model/feed_forward_config.h"
#include "model/hybrid_config.h"
#include "model/rope_config.h"

namespace pd {
namespace {

// Keys that change the arithmetic. A family without one refuses it, unless it is null, false or 0,
constexpr auto kSwitches = std::to_array<const char*>({"attention_bias",
                                                       "attention_k_eq_v",
                                                       "attn_logit_softcapping",
                                                       "clip_qkv",
                                                       "conv_bias",
                                                       "enable_moe_block",
                                                       "final_logit_softcapping",
                                                       "hidden_size_per_layer_input",
                                                       "layer_rope_theta",
                                                       "mamba_proj_bias",
                                                       "mlp_bias",
                                                       "moe_latent_size",
                                                       "n_routed_experts",
                                                       "n_shared_experts",
                                                       "no_rope_layers",
                                                       "num_kv_shared_layers",
                                                       "num_local_experts",
                                                       "per_layer_config",
                                                       "query_pre_attn_scalar",
                                                       "rope_traditional",
                                                       "shared_expert_intermediate_size",
                                                       "shared_intermediate_size",
                                                       "swiglu_limit",
                                                       "use_bias",
                                                       "attention_multiplier"});
// or for these, 1.
constexpr auto kFactors = std::to_array<const char*>(
    {"embedding_multiplier", "logit_scale", "logits_scaling", "output_multiplier",
     "partial_rotary_factor", "qk_scale_factor", "residual_multiplier", "routed_scaling_factor"});

const ModelFamily& family_of(const Fields& file) {
  const auto families = model_families();
  const std::string outer = file.text("model_type");
  std::string type = outer;
  if (const auto wrapped = std::ranges::find(families, outer, &ModelFamily::wrapper);
      wrapped != families.end() && !outer.empty()) {
    type = text_fields(file).text("model_type", outer);
    if (type == outer) return *wrapped;
  }
  std::string known;
  for (const ModelFamily& family : families) {
    if (family.model_type == type) return family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
    if (!family.wrapper.empty()) known += fmt::format(", {}", family.wrapper);
  }
  file.refuse(fmt::format("model_type {:?}", type), "use a model of one of " + known);
}

class ArchitectureReader {
 public:
  ArchitectureReader(const Fields& file, Config& config)
      : file_(file),
        family_(family_of(file)),
        keys_(text_fields(file), family_),
        config_(config),
        spec_(config.spec) {}

  void read() {
    refuse_other_features();
    spec_.vocab = keys_.integer("vocab_size", 1, kMaxWidth);
    spec_.hidden = keys_.integer("hidden_size", 1, kMaxWidth);
    spec_.context = keys_.integer("max_position_embeddings", 1, kMaxContext);
    spec_.norm_eps = static_cast<float>(keys_.number("rms_norm_eps", 0, 1, 1e-6));
    spec_.layers.resize(keys_.integer("num_hidden_layers", 1, kMaxCount));
    read_layers();
    read_embedding();
    read_head();
    config_.tensors = tensors_for(keys_);
  }

 private:
  void refuse_other_features() const {
    for (const char* key : kSwitches) {
      const Json* value = keys_.find(key);
      if (!value || keys_.knows(key) || *value == false || *value == 0) continue;
      if (family_.qkv_bias && key == std::string_view("attention_bias")) continue;
      keys_.refuse(key, kOtherModel);
    }
    for (const char* key : kFactors) {
      const Json* value = keys_.find(key);
      if (value && !keys_.knows(key) && *value != 1) keys_.refuse(key, kOtherModel);
    }
    // "vision" concerns only the tokens of an image.
    const Json* both_ways = keys_.find("use_bidirectional_attention");
    if ((both_ways && *both_ways != false && *both_ways != "vision") ||
        !keys_.flag("is_causal", true)) {
      keys_.refuse("attention that is not causal (use_bidirectional_attention, is_causal)",
                   kOtherModel);
    }
  }

  void read_embedding() {
    spec_.embedding_norm = family_.embedding_norm;
    spec_.embedding_scale = family_.embedding_scale ? std::sqrt(static_cast<float>(spec_.hidden))
                                                    : keys_.factor("embedding_multiplier");
    if (const int width = keys_.count("hidden_size_per_layer_input", kMaxLayerInput); width > 0) {
      if (keys_.integer("vocab_size_per_layer_input", 1, kMaxWidth) != spec_.vocab) {
        keys_.refuse("a vocab_size_per_layer_input other than vocab_size", kOtherModel);
      }
      add_layer_inputs(spec_, width, read_activation(keys_));
    }
    fold_branch_scale(spec_, keys_.factor("residual_multiplier"));
  }

  // A multimodal config may say that the head is tied at either level, and the two may disagree.
  void read_head() {
    constexpr const char* kTied = "tie_word_embeddings";
    const Fields text = text_fields(file_);
    spec_.tied_embeddings =
        file_.find(kTied) ? file_.flag(kTied) || text.flag(kTied) : keys_.flag(kTied);
    config_.stored_head_unties = file_.find("text_config") != nullptr;
    config_.logit_scale = keys_.factor("output_multiplier") / keys_.factor("logits_scaling");
    if (keys_.uses("final_logit_softcapping"))
      spec_.logit_cap = keys_.factor("final_logit_softcapping");
  }

  void read_layers() {
    const int layers = spec_.layer_count();
    const int first_shared = layers - keys_.count("num_kv_shared_layers", layers - 1);
    RopeReader ropes(keys_, keys_.known(), family_.rope_by_layer_type, config_);
    std::array<std::optional<int>, 2> last_with_kv;  // of the full layers, and of the windowed
    for (int index = 0; index < layers; ++index) {
      LayerSpec& layer = spec_.layers[index];
      layer.feed_forward = read_feed_forward(keys_, index, index >= first_shared);
      if (const std::optional<Mixer> other = read_other_mixer(keys_, index, ropes)) {
        layer.mixer = *other;
        continue;
      }
      const bool windowed = is_windowed(index);
      AttentionSpec attention = read_attention(index, windowed);
      attention.rope =
          has_rope(index, ropes) ? ropes.add(attention.head_dim, windowed) : add_rope(spec_, {});
      attention.query_growth = ropes.query_growth();
      if (index < first_shared) {
        last_with_kv[windowed] = index;
      } else {
        share_kv(attention, last_with_kv[windowed]);
      }
      layer.mixer = attention;
      layer.scaled = family_.layer_scale;
      if (family_.output_norms) {
        layer.output_norm_eps = keys_.uses("post_norm_eps")
                                    ? static_cast<float>(keys_.number("post_norm_eps", 0, 1))
                                    : spec_.norm_eps;
      }
    }
    if (spec_.position_bytes() == 0) keys_.refuse("a model without any attention", kOtherModel);
  }

  void share_kv(AttentionSpec& attention, std::optional<int> source) const {
    if (!source || spec_.attention(*source).kv_heads != attention.kv_heads ||
        spec_.attention(*source).head_dim != attention.head_dim) {
      keys_.reject("num_kv_shared_layers", "few enough that each follows a layer of its own kind");
    }
    attention.kv_from = source;
    attention.v_from_k = attention.v_norm = false;
  }

  bool ends_period(int layer) const {
    constexpr const char* kPeriod = "sliding_window_pattern";
    const int period = keys_.integer(kPeriod, 1, kMaxCount);
    return family_.windows == ModelFamily::Windows::kPeriodicFromLast
               ? (spec_.layer_count() - 1 - layer) % period == 0
               : (layer + 1) % period == 0;
  }

  bool is_windowed(int layer) const {
    if (family_.hybrid != Hybrid::kNone) return false;
    if (family_.last_layer_is_full && layer == spec_.layer_count() - 1) return false;
    if (const Json* types = keys_.by_layer("layer_types")) {
      const Json& type = (*types)[layer];
      if (type != "sliding_attention" && type != "full_attention") {
        keys_.reject("layer_types", "a list of full_attention and sliding_attention");
      }
      return type == "sliding_attention";
    }
    switch (family_.windows) {
      case ModelFamily::Windows::kAll:
        return true;
      case ModelFamily::Windows::kUpper:
        return layer >= keys_.count("max_window_layers", kMaxCount);
      case ModelFamily::Windows::kPeriodic:
      case ModelFamily::Windows::kPeriodicFromLast:
        return !ends_period(layer);
      case ModelFamily::Windows::kWithoutRope:
        return is_listed_without_rope(layer);
    }
    return false;
  }

  // Despite its name, the list has 1 for a layer with RoPE.
  bool is_listed_without_rope(int layer) const {
    const Json* list = keys_.find("no_rope_layers");
    if (!list) return (layer + 1) % keys_.integer("no_rope_layer_interval", 1, kMaxCount) == 0;
    if (!list->is_array() || list->size() < spec_.layers.size() ||
        ((*list)[layer] != 0 && (*list)[layer] != 1)) {
      keys_.reject("no_rope_layers", "a list with 0 or 1 for each layer");
    }
    return (*list)[layer] == 0;
  }

  bool has_rope(int layer, const RopeReader& ropes) const {
    if (family_.half_layers) return false;
    if (constexpr const char* kType = "position_embedding_type"; keys_.knows(kType)) {
      return keys_.text(kType) == "rope";
    }
    if (keys_.knows("no_rope_layers")) return !is_listed_without_rope(layer);
    if (!keys_.knows("layer_rope_theta")) return true;
    const Json* thetas = keys_.by_layer("layer_rope_theta");
    if (!thetas) return !ends_period(layer);
    const Json& theta = (*thetas)[layer];
    if (theta != 0 && theta != ropes.theta(false)) {
      keys_.refuse("a layer_rope_theta other than 0 or rope_theta", kOtherModel);
    }
    return theta != 0;
  }

  // What a layer has instead of the model's head size and count of KV heads.
  Json overrides(int layer, bool windowed) const {
    Json own = Json::object();
    if (!keys_.uses("per_layer_config")) {
      if (windowed || !keys_.uses("global_head_dim")) return own;
      own["head_dim"] = keys_.integer("global_head_dim", 2, ModelSpec::kMaxHeadDim);
      if (keys_.is_on("attention_k_eq_v") && keys_.uses("num_global_key_value_heads")) {
        own["num_key_value_heads"] = keys_.integer("num_global_key_value_heads", 1, kMaxCount);
      }
      return own;
    }
    for (const auto& [number, entry] : keys_.find("per_layer_config")->items()) {
      int index = -1;
      std::from_chars(number.data(), number.data() + number.size(), index);
      if (index < 0 || !entry.is_object()) {
        keys_.reject("per_layer_config", "an object from layers' numbers to their settings");
      }
      if (index == layer) own = entry;
    }
    for (const auto& [key, value] : own.items()) {
      if (key == "head_dim" || key == "num_key_value_heads") continue;
      keys_.refuse(fmt::format("{:?} in per_layer_config", key), kOtherModel);
    }
    return own;
  }

  AttentionSpec read_attention(int layer, bool windowed) const {
    const Json own_json = overrides(layer, windowed);
    const Fields own(own_json, keys_.file());
    AttentionSpec a;
    a.heads = keys_.integer("num_attention_heads", 1, kMaxCount);
    a.kv_heads = (own.find("num_key_value_heads") ? own : keys_)
                     .integer("num_key_value_heads", 1, kMaxCount, a.heads);
    a.head_dim = (own.find("head_dim") ? own : keys_)
                     .integer("head_dim", 2, ModelSpec::kMaxHeadDim, spec_.hidden / a.heads);
    if (a.heads % a.kv_heads != 0) {
      keys_.reject("num_key_value_heads", "a divisor of num_attention_heads");
    }
    if (a.head_dim % 2 != 0 || a.head_dim == 0 || a.head_dim > ModelSpec::kMaxHeadDim) {
      keys_.reject("head_dim", fmt::format("an even number up to {}", ModelSpec::kMaxHeadDim));
    }
    const bool windows_are_on =
        !keys_.knows("use_sliding_window") || keys_.is_on("use_sliding_window");
    if (windowed && windows_are_on && keys_.uses("sliding_window")) {
      a.window = keys_.integer("sliding_window", 1, kMaxContext);
    }

    if (family_.unscaled_scores) a.score_scale = 1;
    if (keys_.uses("attention_multiplier")) a.score_scale = keys_.factor("attention_multiplier");
    if (keys_.uses("query_pre_attn_scalar")) {
      a.score_scale = 1 / std::sqrt(keys_.factor("query_pre_attn_scalar"));
    }
    if (keys_.uses("qk_scale_factor")) a.score_scale = a.scale() * keys_.factor("qk_scale_factor");
    a.out_bias = keys_.is_on("attention_bias");
    a.qkv_bias = a.out_bias || family_.qkv_bias;
    a.qk_norm = family_.qk_norm;
    a.v_norm = family_.v_norm;
    a.v_from_k = !windowed && keys_.is_on("attention_k_eq_v");
    a.sinks = family_.sinks;
    a.gated = family_.gated_attention;
    return a;
  }

  const Fields& file_;
  const ModelFamily& family_;
  FamilyKeys keys_;
  Config& config_;
  ModelSpec& spec_;
};

}  // namespace

Fields text_fields(const Fields& file) {
  const Json* text = file.find("text_config");
  if (text && !text->is_object()) file.reject("text_config", "an object");
  return text ? Fields(*text, file.file()) : file;
}

void read_architecture(const Fields& file, Config& config) {
  ArchitectureReader(file, config).read();
}

}  // namespace pd

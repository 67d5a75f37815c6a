#include "model/rope_config.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "model/config_rules.h"

namespace pd {
namespace {

Rope divided(Rope rope, const Fields& scaling, const char* key) {
  const Json* list = scaling.find(key);
  const auto usable = [](const Json& one) { return one.is_number() && one >= 1e-3 && one <= 1e6; };
  if (!list || !list->is_array() || list->size() != rope.frequencies.size() ||
      !std::all_of(list->begin(), list->end(), usable)) {
    scaling.reject(key, fmt::format("{} positive numbers for longrope", rope.frequencies.size()));
  }
  for (std::size_t i = 0; i < list->size(); ++i) rope.frequencies[i] /= (*list)[i].get<float>();
  return rope;
}

}  // namespace

RopeReader::RopeReader(const Fields& keys, const Json& known, bool by_layer_type, Config& config)
    : keys_(keys),
      known_(known),
      by_layer_type_(by_layer_type),
      config_(config),
      stated_context_(config.spec.context),
      full_(merge(false)),
      windowed_(merge(by_layer_type)) {}

// Settings that name no type of layer are for the full ones.
Json RopeReader::merge(bool windowed) const {
  Json merged = Json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const Json* object = keys_.find(key);
    if (!object) continue;
    if (!object->is_object()) keys_.reject(key, "an object");
    if (std::any_of(object->begin(), object->end(), std::mem_fn(&Json::is_object))) {
      if (!by_layer_type_) keys_.refuse("RoPE that differs by layer", "use another model");
      object =
          Fields(*object, keys_.file()).find(windowed ? "sliding_attention" : "full_attention");
      if (!object) continue;
      if (!object->is_object()) keys_.reject(key, "an object for each type of layer");
    } else if (windowed) {
      continue;
    }
    if (object->contains("type")) merged.erase("rope_type");
    merged.update(*object);
  }
  const Fields scaling(merged, keys_.file());
  for (const char* key : {"llama_4_scaling_beta", "long_mscale", "short_mscale"}) {
    if (scaling.find(key) && !known_.contains(key)) keys_.refuse(key, "use another model");
  }
  return merged;
}

double RopeReader::theta(bool windowed) const {
  const char* older = windowed && by_layer_type_ ? "rope_local_base_freq" : "rope_theta";
  return settings(windowed).number("rope_theta", 2, 1e15, keys_.number(older, 2, 1e15, 10000));
}

int RopeReader::original_context(const Fields& scaling) const {
  constexpr const char* kKey = "original_max_position_embeddings";
  return (known_.contains(kKey) ? keys_ : scaling).integer(kKey, 1, kMaxContext, stated_context_);
}

QueryGrowth RopeReader::query_growth() const {
  const Fields scaling = settings(false);
  const auto gain = static_cast<float>(scaling.number("llama_4_scaling_beta", 0, 1e3, 0));
  return gain > 0 ? QueryGrowth{gain, original_context(scaling)} : QueryGrowth();
}

float RopeReader::score_gain() const {
  const Fields scaling = settings(false);
  if (scaling.text("rope_type", scaling.text("type", "default")) == "default") return 1;
  const Yarn yarn = {scaling.number("factor", 1e-3, 1e6, 1)};
  return static_cast<float>(std::pow(yarn.gain(scaling.number("mscale_all_dim", 0, 1e3, 0)), 2));
}

int RopeReader::add(int head_dim, bool windowed) {
  const Fields scaling = settings(windowed);
  std::string type = scaling.text("rope_type", scaling.text("type", "default"));
  if (!scaling.find("rope_type") && !scaling.find("type") &&
      scaling.number("factor", 1e-3, 1e6, 1) != 1) {
    scaling.reject("rope_type", "given beside a factor, such as \"yarn\" or \"linear\"");
  }
  // Phi-3's first configs have older names for it.
  if (known_.contains("original_max_position_embeddings") && (type == "su" || type == "yarn")) {
    type = "longrope";
  }
  constexpr const char* kShare = "partial_rotary_factor";
  const double share = scaling.number(kShare, 0, 1, keys_.number(kShare, 0, 1, 1));
  const int turned = static_cast<int>(head_dim * share);
  const bool proportional = type == "proportional";
  if (share != 1 && !proportional && !known_.contains(kShare)) {
    keys_.refuse(kShare, "use another model");
  }
  if (turned % 2 != 0 && !proportional) keys_.reject(kShare, "such that whole pairs turn");

  const double base = theta(windowed);
  Rope rope = Rope::plain(proportional ? head_dim : turned, base);
  if (proportional) {
    std::fill(rope.frequencies.begin() + turned / 2, rope.frequencies.end(), 0.0F);
    rope.stretch_linearly(scaling.number("factor", 1e-3, 1e6, 1));
  } else if (type == "linear") {
    rope.stretch_linearly(scaling.number("factor", 1e-3, 1e6));
  } else if (type == "llama3") {
    rope.stretch_llama3(scaling.number("factor", 1e-3, 1e6), original_context(scaling),
                        scaling.number("low_freq_factor", 0, 1e6),
                        scaling.number("high_freq_factor", 0, 1e6));
  } else if (type == "yarn") {
    apply_yarn(scaling, base, rope);
  } else if (type == "longrope" && !by_layer_type_) {
    apply_longrope(scaling, rope);
  } else if (type != "default") {
    keys_.refuse(fmt::format("RoPE scaling of type {:?}", type),
                 "use a model with linear, llama3, yarn, longrope, proportional or none");
  }
  const int index = add_rope(config_.spec, rope);
  if (type == "longrope") config_.short_rope->index = index;
  return index;
}

void RopeReader::apply_yarn(const Fields& scaling, double base, Rope& rope) {
  const int original = original_context(scaling);
  Yarn yarn = {scaling.number("factor", 1e-3, 1e6, 1.0 * stated_context_ / original), original};
  yarn.beta_fast = scaling.number("beta_fast", 1e-6, 1e6, yarn.beta_fast);
  yarn.beta_slow = scaling.number("beta_slow", 1e-6, 1e6, yarn.beta_slow);
  yarn.truncate = scaling.flag("truncate", yarn.truncate);
  yarn.apply(base, rope, config_.spec.context);

  const double mscale = scaling.number("mscale", 0, 1e3, 0);
  const double all_dim = scaling.number("mscale_all_dim", 0, 1e3, 0);
  const double usual =
      mscale > 0 && all_dim > 0 ? yarn.gain(mscale) / yarn.gain(all_dim) : yarn.gain(1);
  // vLLM's key multiplies the usual gain, and that of transformers replaces it.
  const double gain = usual * scaling.number("attn_factor", 0, 1e3, 1);
  rope.scale = static_cast<float>(scaling.number("attention_factor", 0, 1e3, gain));
}

void RopeReader::apply_longrope(const Fields& scaling, Rope& rope) {
  const int original = std::max(original_context(scaling), 2);
  const double factor = scaling.number("factor", 1e-3, 1e6, 1.0 * stated_context_ / original);
  const double usual = factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original)) : 1;
  rope.scale = static_cast<float>(scaling.number("attention_factor", 0, 1e3, usual));
  config_.short_rope = {.context = original, .rope = divided(rope, scaling, "short_factor")};
  rope = divided(rope, scaling, "long_factor");
}

}  // namespace pd

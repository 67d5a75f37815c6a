#include "model/family_keys.h"

#include <algorithm>
#include <array>

#include "model/config_rules.h"

namespace pd {
namespace {

// A null here turns the feature off, where otherwise it stands for the default.
constexpr std::array<std::string_view, 5> kNullable = {
    "block_ffn_dim_multiplier", "final_logit_softcapping", "num_key_value_heads", "q_lora_rank",
    "sliding_window"};

// The list of layers, however it is spelt, also says how many there are.
void list_half_layers(const Fields& text, Json& settings) {
  constexpr const char* kPattern = "hybrid_override_pattern";
  if (!settings.contains("layer_types")) {
    constexpr std::string_view kLetters = "M*E-";
    constexpr std::array kTypes = {"linear_attention", "full_attention", "moe", "mlp"};
    const std::string pattern = text.text(kPattern);
    if (pattern.empty() || pattern.find_first_not_of(kLetters) != std::string::npos) {
      text.reject(kPattern, "one of M, *, E and - for each layer");
    }
    for (const char letter : pattern)
      settings["layer_types"].push_back(kTypes[kLetters.find(letter)]);
  }
  settings["num_hidden_layers"] = settings["layer_types"].size();
}

Json with_defaults(const Fields& text, const ModelFamily& family) {
  Json settings = Json::parse(family.keys);
  if (text.find("rope_scaling") && !family.rope_by_layer_type) settings.erase("rope_parameters");
  for (const auto& [key, value] : text.json().items()) {
    if (!value.is_null() || std::ranges::count(kNullable, key) > 0) settings[key] = value;
  }
  for (const auto& [other, usual] : {std::pair("num_experts", "num_local_experts"),
                                     std::pair("top_k_experts", "num_experts_per_tok")}) {
    if (text.find(other) && !text.find(usual)) settings[usual] = *text.find(other);
  }
  const Json spellings = Json::parse(family.spellings);
  for (const auto& [own, usual] : spellings.items()) {
    if (const Json* value = text.find(own.c_str())) settings[usual.get<std::string>()] = *value;
    settings.erase(own);
  }
  if (family.half_layers) list_half_layers(text, settings);
  return settings;
}

}  // namespace

FamilyKeys::FamilyKeys(const Fields& text, const ModelFamily& family)
    : FamilyKeys(std::make_unique<Json>(with_defaults(text, family)), text, family) {}

FamilyKeys::FamilyKeys(std::unique_ptr<Json> settings, const Fields& text,
                       const ModelFamily& family)
    : Fields(*settings, text.file()),
      settings_(std::move(settings)),
      family_(family),
      known_(Json::parse(family.keys)) {}

const Json* FamilyKeys::by_layer(const char* key) const {
  const Json* list = find(key);
  if (list && (!list->is_array() || list->size() != integer("num_hidden_layers", 1, kMaxCount))) {
    reject(key, "a list with an entry for each layer");
  }
  return list;
}

bool FamilyKeys::lists(const char* key, int layer) const {
  const Json* list = find(key);
  if (!list || !list->is_array()) reject(key, "a list of layers");
  return std::count(list->begin(), list->end(), layer) > 0;
}

void FamilyKeys::allow_only(const char* key, std::initializer_list<Json> values) const {
  const Json* value = find(key);
  if (value && std::count(values.begin(), values.end(), *value) == 0) {
    refuse(fmt::format("{} other than {}", key, values.begin()->dump()), kOtherModel);
  }
}

}  // namespace pd

#include "model/pooling_config.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/files.h"
#include "model/config_fields.h"
#include "model/config_rules.h"

namespace pd {
namespace {

constexpr const char* kModules = "modules.json";
constexpr const char* kInputSettings = "sentence_bert_config.json";
constexpr const char* kPromptSettings = "config_sentence_transformers.json";
constexpr const char* kOtherEmbedder = "use another embedding model";

struct ModeName {
  Pooling::Mode mode;
  const char* name;
  const char* flag;  // older files have these, and join the results in this order
};
constexpr auto kModeNames = std::to_array<ModeName>(
    {{Pooling::Mode::kFirst, "cls", "pooling_mode_cls_token"},
     {Pooling::Mode::kMax, "max", "pooling_mode_max_tokens"},
     {Pooling::Mode::kMean, "mean", "pooling_mode_mean_tokens"},
     {Pooling::Mode::kMeanOverRoot, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
     {Pooling::Mode::kWeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"},
     {Pooling::Mode::kLast, "lasttoken", "pooling_mode_lasttoken"}});

bool is_pooling_folder(std::string_view name) {
  return name.size() > 1 && std::isdigit(static_cast<unsigned char>(name[0])) != 0 &&
         name.substr(1) == "_Pooling";
}

// A module's class, without its package if that is sentence-transformers itself.
std::string class_of(const Fields& module) {
  const std::string type = module.text("type");
  return type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : type;
}

std::vector<Pooling::Mode> read_modes(const Fields& file) {
  std::vector<Pooling::Mode> modes;
  if (const Json* names = file.find("pooling_mode")) {
    for (const Json& name : *names) {  // a lone string iterates as a list of one
      const auto* known =
          std::ranges::find_if(kModeNames, [&](const ModeName& one) { return name == one.name; });
      if (known == kModeNames.end() || modes.size() == kModeNames.size())
        file.refuse("this pooling_mode", kOtherEmbedder);
      modes.push_back(known->mode);
    }
  } else {
    for (const ModeName& one : kModeNames) {
      if (file.flag(one.flag)) modes.push_back(one.mode);
    }
  }
  if (modes.empty()) modes = {Pooling::Mode::kMean};
  return modes;
}

void read_input_settings(const Fields& file, Pooling& pooling) {
  pooling.max_tokens = file.integer("max_seq_length", 0, kMaxContext, 0);
  if (file.flag("do_lower_case")) file.refuse("do_lower_case", kOtherEmbedder);
  if (file.text("transformer_task", "feature-extraction") != "feature-extraction")
    file.refuse("this transformer_task", kOtherEmbedder);
  for (const char* key : {"processing_kwargs", "config_args", "config_kwargs"}) {
    if (const Json* value = file.find(key); value && !value->empty())
      file.refuse(key, kOtherEmbedder);
  }
  const Json* modalities = file.find("modality_config");
  pooling.as_message = modalities && modalities->contains("message");
}

void read_prompt_settings(const Fields& file, Pooling& pooling) {
  pooling.dimensions = file.integer("truncate_dim", 0, kMaxWidth, 0);
  const std::string name = file.text("default_prompt_name");
  if (name.empty()) return;
  const Json* prompts = file.find("prompts");
  if (!prompts || !prompts->contains(name)) file.reject("default_prompt_name", "among \"prompts\"");
  pooling.prompt = Fields(*prompts, file.file()).text(name.c_str());
}

}  // namespace

std::optional<Pooling> read_pooling(const std::filesystem::path& folder) {
  const std::string list = (folder / kModules).string();
  if (!std::filesystem::exists(list)) return std::nullopt;
  const Json entries = parse_json(decode_text(read_file(list), list), list);
  std::vector<Fields> modules;
  for (const Json& entry : entries) modules.emplace_back(entry, list);
  if (std::ranges::count(modules, "Pooling", class_of) == 0) return std::nullopt;

  constexpr std::array kOrder = {"Transformer", "Pooling", "Normalize"};
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (i == kOrder.size() || class_of(modules[i]) != kOrder[i])
      modules[i].refuse(fmt::format("the module {:?}", class_of(modules[i])), kOtherEmbedder);
  }
  const std::string place = modules[1].text("path");
  if (!is_pooling_folder(place)) modules[1].reject("path", "a folder such as 1_Pooling");

  Pooling pooling = {.normalised = modules.size() == kOrder.size()};
  const auto read_if_there = [&](const char* name, const auto& read) {
    if (const auto path = folder / name; std::filesystem::exists(path))
      read(Fields(read_json_object(path), path.string()), pooling);
  };
  read_if_there(kInputSettings, read_input_settings);
  read_if_there(kPromptSettings, read_prompt_settings);

  const std::filesystem::path path = folder / place / "config.json";
  const Json json = read_json_object(path);
  const Fields file(json, path.string());
  pooling.modes = read_modes(file);
  if (!file.flag("include_prompt", true) && !pooling.prompt.empty() && !pooling.as_message &&
      pooling.needs_every_position()) {
    file.refuse("a default prompt that include_prompt leaves out", kOtherEmbedder);
  }
  return pooling;
}

bool is_pooling_file(std::string_view name) {
  constexpr std::string_view kConfig = "/config.json";
  return name == kModules || name == kInputSettings || name == kPromptSettings ||
         (name.ends_with(kConfig) &&
          is_pooling_folder(name.substr(0, name.size() - kConfig.size())));
}

}  // namespace pd

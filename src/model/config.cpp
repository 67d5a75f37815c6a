#include "model/config.h"

#include <algorithm>

#include "model/config_fields.h"
#include "model/config_rules.h"
#include "model/encodings/settings.h"
#include "model/family_config.h"
#include "model/gguf/gguf.h"
#include "model/pooling_config.h"

namespace pd {
namespace {

void add_tokens(const Fields& fields, const char* key, std::vector<Token>& tokens) {
  const Json* ids = fields.find(key);
  if (!ids) return;
  for (const Json& id : *ids) {  // a lone number iterates as a list of one
    if (!id.is_number_integer()) fields.reject(key, "a token id or a list of them");
    if (id >= 0 && id <= kMaxWidth) tokens.push_back(id.get<Token>());
  }
}

void read_sampling(const Fields& fields, GenerationDefaults& defaults) {
  const auto number = [&](const char* key, double low, double high, double fallback) {
    return static_cast<float>(fields.number(key, low, high, fallback));
  };
  const bool greedy = fields.find("do_sample") && !fields.flag("do_sample");
  if (fields.find("do_sample") || fields.find("temperature")) {
    defaults.temperature = greedy ? 0 : number("temperature", 0, 1e3, 1);
    // Sampling in transformers keeps 50 tokens unless the file says otherwise.
    defaults.top_k = greedy || fields.mentions("top_k") ? 0 : 50;
    defaults.top_p = 1;
  }
  defaults.top_k = std::max(0, fields.integer("top_k", -1, kMaxContext, defaults.top_k));
  defaults.top_p = number("top_p", 0, 1, defaults.top_p);
  defaults.min_p = number("min_p", 0, 1, 0);
  defaults.repeat_penalty = number("repetition_penalty", 1e-3, 1e3, 1);
  add_tokens(fields, "suppress_tokens", defaults.suppressed);
}

}  // namespace

void Config::fit_context(int context) {
  if (!short_rope || (context > 0 ? context : spec.context) > short_rope->context) return;
  spec.ropes[short_rope->index] = short_rope->rope;
  short_rope.reset();
}

void Config::embed_with(Pooling how) {
  pooling = std::move(how);
  spec.embeds = true;
  spec.logit_cap = 0;
  logit_scale = 1;
}

Config read_config(const std::filesystem::path& folder) {
  if (gguf::is_file(folder)) return gguf::read_config(folder);
  const std::filesystem::path path = folder / "config.json";
  if (!std::filesystem::exists(path)) {
    fail("{} has no config.json; name a Hugging Face model's folder or its hub id",
         folder.string());
  }
  const Json json = read_json_object(path);
  const Fields fields(json, path.string());

  Config config;
  read_architecture(fields, config);
  if (std::optional<Pooling> pooling = read_pooling(folder)) config.embed_with(std::move(*pooling));
  encodings::read_settings(json, path.string());  // so that a refusal comes before any download
  const Fields text = text_fields(fields);
  const auto dtype_in = [](const Fields& one, const std::string& fallback) {
    return one.text("dtype", one.text("torch_dtype", fallback));
  };
  const std::string dtype = dtype_in(fields, dtype_in(text, ""));
  if (dtype == "float32") config.dtype = DType::kF32;
  if (dtype == "float16") config.dtype = DType::kF16;
  config.initializer_range = static_cast<float>(text.number("initializer_range", 0, 1e3, 0.02));
  add_tokens(fields, "eos_token_id", config.generation.eos);
  if (fields.find("text_config")) add_tokens(text, "eos_token_id", config.generation.eos);

  if (const auto generation = folder / "generation_config.json";
      std::filesystem::exists(generation)) {
    const Json object = read_json_object(generation);
    const Fields wishes(object, generation.string());
    add_tokens(wishes, "eos_token_id", config.generation.eos);
    read_sampling(wishes, config.generation);
  } else {
    read_sampling(fields, config.generation);  // where older models keep these
  }
  return config;
}

}  // namespace pd

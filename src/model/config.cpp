#include "model/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "model/config_rules.h"
#include "model/encodings/settings.h"
#include "model/gguf/gguf.h"

namespace pd {
namespace {

// What a family has without saying so, and transformers' defaults for the keys it may leave out.
struct Family {
  std::string_view model_type;
  bool qkv_bias = false;
  bool qk_norm = false;
  enum { kNever, kAlways, kOptIn } window = kNever;
  int context = 0;
  int head_dim = 0;  // 0 for hidden / heads
};

constexpr std::array kFamilies = {
    Family{.model_type = "llama", .context = 2048},
    Family{.model_type = "mistral", .window = Family::kAlways, .context = 131072},
    Family{.model_type = "qwen2", .qkv_bias = true, .window = Family::kOptIn, .context = 32768},
    Family{.model_type = "qwen3",
           .qk_norm = true,
           .window = Family::kOptIn,
           .context = 32768,
           .head_dim = 128},
};

// Checked access to one JSON object. A null value counts as absent.
class Fields {
 public:
  Fields(const Json& object, std::string file) : object_(object), file_(std::move(file)) {}

  const std::string& file() const { return file_; }
  bool mentions(const char* key) const { return object_.contains(key); }
  const Json* find(const char* key) const {
    const auto found = object_.find(key);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  double number(const char* key, double low, double high,
                std::optional<double> fallback = {}) const {
    const Json* value = find(key);
    if (!value && fallback) return *fallback;
    if (!value || !value->is_number() || value->get<double>() < low ||
        value->get<double>() > high) {
      reject(key, fmt::format("a number from {} to {}", low, high));
    }
    return value->get<double>();
  }
  int integer(const char* key, int low, int high, std::optional<double> fallback = {}) const {
    const double value = number(key, low, high, fallback);
    if (value != std::floor(value)) reject(key, "a whole number");
    return static_cast<int>(value);
  }
  bool flag(const char* key, bool fallback = false) const {
    const Json* value = find(key);
    if (value && !value->is_boolean()) reject(key, "true or false");
    return value ? value->get<bool>() : fallback;
  }
  std::string text(const char* key, const std::string& fallback = "") const {
    const Json* value = find(key);
    if (value && !value->is_string()) reject(key, "a string");
    return value ? value->get<std::string>() : fallback;
  }

  [[noreturn]] void reject(const char* key, std::string_view wanted) const {
    fail("{}: \"{}\" {} be {}; mend it or get a fresh copy", file_, key,
         find(key) ? "must" : "is missing and must", wanted);
  }
  [[noreturn]] void refuse(std::string_view feature, std::string_view remedy) const {
    fail("{}: {} is not supported; {}", file_, feature, remedy);
  }

 private:
  const Json& object_;
  std::string file_;
};

const Family& family_of(const Fields& config) {
  const std::string type = config.text("model_type");
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == type) return family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  config.refuse(fmt::format("model_type {:?}", type), "use a model of one of " + known);
}

void refuse_missing_features(const Fields& config, const Family& family) {
  constexpr std::string_view kRemedy = "use another model";
  if (const std::string act = config.text("hidden_act", "silu"); act != "silu" && act != "swish") {
    config.refuse(fmt::format("hidden_act {:?}", act), kRemedy);
  }
  if (config.flag("mlp_bias")) config.refuse("mlp_bias", kRemedy);
  if (config.flag("rope_traditional")) config.refuse("rope_traditional", kRemedy);  // mlx-lm's key
  if (config.flag("attention_bias") && !family.qkv_bias) config.refuse("attention_bias", kRemedy);
  if (config.number("partial_rotary_factor", 0, 1, 1) != 1) {
    config.refuse("partial_rotary_factor", kRemedy);
  }
}

std::vector<int> read_windows(const Fields& config, const Family& family, int layers) {
  std::vector<int> windows(layers);
  if (family.window == Family::kNever) return windows;
  if (family.window == Family::kOptIn && !config.flag("use_sliding_window")) return windows;
  const int window = config.integer("sliding_window", 1, kMaxContext,
                                    config.mentions("sliding_window") ? 0 : 4096);
  const int first =
      family.window == Family::kOptIn ? config.integer("max_window_layers", 0, kMaxCount, 28) : 0;
  const Json* types = config.find("layer_types");
  if (types && (!types->is_array() || types->size() != windows.size())) {
    config.reject("layer_types", "a list with an entry for each layer");
  }
  for (int layer = 0; layer < layers; ++layer) {
    const bool slides = types ? (*types)[layer] == "sliding_attention" : layer >= first;
    if (types && !slides && (*types)[layer] != "full_attention") {
      config.reject("layer_types", "a list of full_attention and sliding_attention");
    }
    windows[layer] = slides ? window : 0;
  }
  return windows;
}

void apply_yarn(const Fields& scaling, double theta, int original, ModelSpec& spec) {
  Yarn yarn = {scaling.number("factor", 1e-3, 1e6, 1.0 * spec.context / original), original};
  yarn.beta_fast = scaling.number("beta_fast", 1e-6, 1e6, yarn.beta_fast);
  yarn.beta_slow = scaling.number("beta_slow", 1e-6, 1e6, yarn.beta_slow);
  yarn.truncate = scaling.flag("truncate", yarn.truncate);
  yarn.apply(theta, spec);

  const double mscale = scaling.number("mscale", 0, 1e3, 0);
  const double all_dim = scaling.number("mscale_all_dim", 0, 1e3, 0);
  const double usual =
      mscale > 0 && all_dim > 0 ? yarn.gain(mscale) / yarn.gain(all_dim) : yarn.gain(1);
  // vLLM's key multiplies the usual gain, and that of transformers replaces it.
  const double gain = usual * scaling.number("attn_factor", 0, 1e3, 1);
  spec.rope.scale = static_cast<float>(scaling.number("attention_factor", 0, 1e3, gain));
}

// Older files have rope_theta and rope_scaling; newer ones have both inside rope_parameters.
void read_rope(const Fields& config, ModelSpec& spec) {
  Json merged = Json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const Json* object = config.find(key);
    if (!object) continue;
    if (!object->is_object()) config.reject(key, "an object");
    if (object->contains("type")) merged.erase("rope_type");
    merged.update(*object);
  }
  for (const auto& [key, value] : merged.items()) {
    if (value.is_object()) config.refuse("RoPE that differs by layer", "use another model");
  }
  const Fields scaling(merged, config.file());
  refuse_missing_features(scaling, {});

  const double theta =
      scaling.number("rope_theta", 2, 1e15, config.number("rope_theta", 2, 1e15, 10000));
  const int original =
      scaling.integer("original_max_position_embeddings", 1, kMaxContext, spec.context);
  const std::string type = scaling.text("rope_type", scaling.text("type", "default"));
  spec.rope = Rope::plain(spec.head_dim, theta);
  if (type == "linear") {
    spec.rope.stretch_linearly(scaling.number("factor", 1e-3, 1e6));
  } else if (type == "llama3") {
    spec.rope.stretch_llama3(scaling.number("factor", 1e-3, 1e6), original,
                             scaling.number("low_freq_factor", 0, 1e6),
                             scaling.number("high_freq_factor", 0, 1e6));
  } else if (type == "yarn") {
    apply_yarn(scaling, theta, original, spec);
  } else if (type != "default") {
    config.refuse(fmt::format("RoPE scaling of type {:?}", type),
                  "use a model with linear, llama3, yarn or none");
  }
}

ModelSpec read_spec(const Fields& config) {
  const Family& family = family_of(config);
  refuse_missing_features(config, family);
  ModelSpec spec;
  spec.vocab = config.integer("vocab_size", 1, kMaxWidth);
  spec.hidden = config.integer("hidden_size", 1, kMaxWidth);
  spec.intermediate = config.integer("intermediate_size", 1, kMaxWidth);
  spec.layers = config.integer("num_hidden_layers", 1, kMaxCount);
  spec.heads = config.integer("num_attention_heads", 1, kMaxCount);
  spec.kv_heads = config.integer("num_key_value_heads", 1, kMaxCount, spec.heads);
  spec.head_dim = config.integer("head_dim", 2, ModelSpec::kMaxHeadDim,
                                 family.head_dim > 0 ? family.head_dim : spec.hidden / spec.heads);
  if (spec.heads % spec.kv_heads != 0) {
    config.reject("num_key_value_heads", "a divisor of num_attention_heads");
  }
  if (spec.head_dim % 2 != 0 || spec.head_dim == 0 || spec.head_dim > ModelSpec::kMaxHeadDim) {
    config.reject("head_dim", fmt::format("an even number up to {}", ModelSpec::kMaxHeadDim));
  }
  spec.context = config.integer("max_position_embeddings", 1, kMaxContext, family.context);
  spec.norm_eps = static_cast<float>(config.number("rms_norm_eps", 0, 1, 1e-6));
  spec.tied_embeddings = config.flag("tie_word_embeddings");
  spec.qkv_bias = family.qkv_bias;
  spec.qk_norm = family.qk_norm;
  spec.windows = read_windows(config, family, spec.layers);
  read_rope(config, spec);
  return spec;
}

void add_eos(const Fields& fields, std::vector<Token>& eos) {
  const Json* ids = fields.find("eos_token_id");
  if (!ids) return;
  for (const Json& id : *ids) {  // a lone number iterates as a list of one
    if (!id.is_number_integer()) fields.reject("eos_token_id", "a token id or a list of them");
    if (id >= 0 && id <= kMaxWidth) eos.push_back(id.get<Token>());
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
}

}  // namespace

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
  config.spec = read_spec(fields);
  encodings::read_settings(json, path.string());  // so that a refusal comes before any download
  const std::string dtype = fields.text("dtype", fields.text("torch_dtype"));
  if (dtype == "float32") config.dtype = DType::kF32;
  if (dtype == "float16") config.dtype = DType::kF16;
  config.initializer_range = static_cast<float>(fields.number("initializer_range", 0, 1e3, 0.02));
  add_eos(fields, config.generation.eos);

  if (const auto generation = folder / "generation_config.json";
      std::filesystem::exists(generation)) {
    const Json object = read_json_object(generation);
    const Fields wishes(object, generation.string());
    add_eos(wishes, config.generation.eos);
    read_sampling(wishes, config.generation);
  } else {
    read_sampling(fields, config.generation);  // where older models keep these
  }
  return config;
}

}  // namespace pd

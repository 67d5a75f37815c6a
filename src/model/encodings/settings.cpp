#include "model/encodings/settings.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace pd::encodings {
namespace {

// One object of the settings. A null value counts as absent, and so does all of a null object.
class Section {
 public:
  Section(const Json& object, const std::string& file) : object_(object), file_(file) {}

  const Json& operator[](const char* key) const {
    static const Json kNull;
    const auto found = object_.find(key);
    return found == object_.end() ? kNull : *found;
  }
  Section within(const Json& object) const { return {object, file_}; }

  // In lower case, which older files do not keep to.
  std::string word(const char* key, const std::string& fallback) const {
    const Json& value = (*this)[key];
    if (value.is_null()) return fallback;
    if (!value.is_string()) refuse(fmt::format("{} {}", key, value.dump()));
    std::string text = value.get<std::string>();
    for (char& letter : text)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return text;
  }

  // The first choice is the default.
  std::string one_of(const char* key, std::initializer_list<std::string_view> choices) const {
    std::string text = word(key, std::string(*choices.begin()));
    if (std::ranges::count(choices, text) == 0) refuse(fmt::format("{} {:?}", key, text));
    return text;
  }

  void require_bits(const char* key, std::initializer_list<int> choices) const {
    const Json& value = (*this)[key];
    if (value.is_null() || std::ranges::any_of(choices, [&](int bits) { return value == bits; }))
      return;
    refuse(fmt::format("{} {}", key, value.dump()));
  }

  // A size, or a list of them. The decoders take tiles to be powers of two, or whole rows.
  void require_tiles(const char* key) const {
    for (const Json& size : (*this)[key]) {
      if (size == -1 ||
          (size.is_number_unsigned() && std::has_single_bit(size.get<std::uint64_t>())))
        continue;
      refuse(fmt::format("{} {}", key, (*this)[key].dump()));
    }
  }

  void require_none(const char* key) const {
    if (const Json& value = (*this)[key]; !value.empty() && value != false) refuse(key);
  }

  [[noreturn]] void refuse(const std::string& feature) const {
    fail(
        "{}: quantisation with {} is not supported; use the model's f16 or bf16 release, or a "
        "GGUF file",
        file_, feature);
  }

 private:
  const Json& object_;
  const std::string& file_;
};

void check_gptq(const Section& gptq, Settings& settings) {
  gptq.require_bits("bits", {2, 3, 4, 8});
  gptq.require_none("is_marlin_format");
  gptq.require_none("rotation");
  gptq.require_none("adapter");
  gptq.one_of("pack_dtype", {"int32"});
  if (gptq["desc_act"] == true && gptq["group_size"] != -1 && gptq["static_groups"] != true) {
    gptq.refuse("GPTQ's act-order (desc_act)");
  }
  const char* key = gptq["checkpoint_format"].is_null() ? "format" : "checkpoint_format";
  settings.gptq_zeros_less_one = gptq.one_of(key, {"gptq", "gptq_v2"}) == "gptq";
}

void check_awq(const Section& awq) {
  awq.require_bits("bits", {4});
  for (const char* key : {"version", "format", "checkpoint_format"}) awq.one_of(key, {"gemm"});
  if (awq["backend"] == "llm-awq") awq.refuse("the backend llm-awq");
}

void check_compressed_tensors(const Section& all) {
  const auto check_format = [](const Section& section) {
    section.one_of("format", {"dense", "int-quantized", "float-quantized", "naive-quantized",
                              "pack-quantized", "mixed-precision", "nvfp4-pack-quantized",
                              "mxfp4-pack-quantized", "mxfp8-quantized"});
  };
  check_format(all);
  all.require_none("transform_config");
  all.within(all["sparsity_config"]).one_of("format", {"dense"});
  for (const Json& entry : all["config_groups"]) {
    const Section group = all.within(entry);
    const Section weights = all.within(group["weights"]);
    check_format(group);
    weights.require_bits("num_bits", {2, 3, 4, 5, 6, 8});
    weights.require_tiles("group_size");
    weights.require_tiles("block_structure");
    if (const Json& order = weights["actorder"];
        order == true || order == "group" || order == "dynamic") {
      weights.refuse("act-order groups (actorder)");
    }
  }
}

void check_mlx(const Section& mlx, const Json& modules) {
  const auto check_mode = [](const Section& section) {
    section.one_of("mode", {"affine", "mxfp4", "nvfp4", "mxfp8"});
  };
  check_mode(mlx);
  for (const Json& module : modules) check_mode(mlx.within(module));
}

void read_method(const Section& parent, const char* key, Settings& settings) {
  if (parent[key].is_null()) return;
  const Section section = parent.within(parent[key]);
  if (section["load_in_4bit"] == true || section["load_in_8bit"] == true)
    section.refuse("bitsandbytes");
  const bool by_modelopt = !section["quant_algo"].is_null();
  const std::string method = section.word("quant_method", by_modelopt ? "modelopt" : "");
  section.require_tiles("group_size");
  section.require_tiles("weight_block_size");
  if (method.empty()) {
    if (section["bits"].is_null())
      section.refuse(fmt::format("a {} that has neither bits nor a quant_method", key));
    check_mlx(section, parent[key]);
  } else if (method == "gptq") {
    check_gptq(section, settings);
  } else if (method == "awq") {
    check_awq(section);
  } else if (method == "compressed-tensors") {
    check_compressed_tensors(section);
  } else if (method == "modelopt") {
    section.one_of("quant_algo", {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "nvfp4",
                                  "w4a16_nvfp4", "mixed_precision"});
  } else if (method == "fp8") {
    section.one_of("fmt", {"e4m3"});
  } else if (method != "fbgemm_fp8" && method != "mxfp4" && method != "mxfp8") {
    section.refuse(fmt::format("quant_method {:?}", method));
  }
}

}  // namespace

Settings read_settings(const Json& config, const std::string& file) {
  Settings settings;
  const Section whole(config, file);
  for (const Section& parent : {whole.within(whole["text_config"]), whole}) {
    for (const char* key : {"quantization", "quantization_config"})
      read_method(parent, key, settings);
  }
  return settings;
}

}  // namespace pd::encodings

#include "model/gguf/settings.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "model/config_rules.h"

namespace pd::gguf {
namespace {

// Keys that change nothing in a model of ours, or that the tensors tell better.
constexpr std::array kIdleKeys = {"attention.layer_norm_epsilon", "rope.scaling.finetuned",
                                  "tensor_data_layout", "vocab_size"};

// A multimodal model's file may describe an encoder. If it holds one too, its tensors are refused.
bool is_for_other_media(std::string_view key) {
  return key.starts_with("vision.") || key.starts_with("audio.") || key.starts_with("mm.");
}

}  // namespace

Settings::Settings(const Parts& parts)
    : parts_(parts), architecture_(architecture_of(parts.first().metadata())) {}

const std::string& Settings::key(std::string_view name) {
  return *heeded_.insert(fmt::format("{}.{}", architecture_.name, name)).first;
}

bool Settings::knows(std::string_view name) const {
  return std::ranges::count(architecture_.keys, name) > 0;
}

std::optional<float> Settings::factor(std::string_view name) {
  if (!knows(name) || !metadata().has(key(name)) || metadata().is_zero(key(name))) return {};
  return static_cast<float>(metadata().number(key(name), 1e-6, 1e6));
}

int Settings::count(std::string_view name, int most) {
  return knows(name) ? metadata().integer(key(name), 0, most, 0) : 0;
}

std::vector<int> Settings::sizes(std::string_view name, int layers, int most) {
  std::vector<int> sizes;
  if (!metadata().is_list(key(name))) {
    sizes.assign(layers, metadata().integer(key(name), 1, most));
    return sizes;
  }
  const std::vector<float> listed = metadata().numbers(key(name));
  const auto usable = [&](double size) {
    return size >= 1 && size <= most && size == std::floor(size);
  };
  if (std::ssize(listed) != layers || !std::ranges::all_of(listed, usable)) {
    metadata().reject(key(name), fmt::format("a whole number from 1 to {} for each layer", most));
  }
  for (const float size : listed) sizes.push_back(static_cast<int>(size));
  return sizes;
}

std::vector<bool> Settings::pattern(std::string_view name, int layers, int usual_period) {
  std::vector<bool> flags(layers, true);
  if (metadata().is_list(key(name))) {
    const std::vector<float> listed = metadata().numbers(key(name));
    if (std::ssize(listed) != layers) metadata().reject(key(name), "one flag a layer");
    for (int layer = 0; layer < layers; ++layer) flags[layer] = listed[layer] != 0;
  } else if (const int period = metadata().integer(key(name), 0, kMaxCount, usual_period);
             period > 0) {
    for (int layer = period - 1; layer < layers; layer += period) flags[layer] = false;
  }
  return flags;
}

std::vector<float> Settings::vector(std::string_view name, int size) const {
  std::vector<float> values(size, 1);
  const Tensor& stored = parts_.require(name, {size});
  if (!stored.file->is_stand_in()) {
    convert(stored.bytes.data(), stored.type->scheme.scale_type, values.data(), DType::kF32, size);
  }
  return values;
}

void Settings::refuse_other_keys() {
  if (metadata().flag(key("attention.causal")) == false) {
    metadata().refuse("attention that is not causal", "use another model");
  }
  for (const char* name : kIdleKeys) key(name);
  for (const std::string_view name : architecture_.keys) key(name);
  const std::string prefix = fmt::format("{}.", architecture_.name);
  for (const std::string_view name : metadata().keys()) {
    if (!name.starts_with(prefix) || is_for_other_media(name.substr(prefix.size()))) continue;
    if (!heeded_.contains(name) && !metadata().is_zero(name)) {
      metadata().refuse("the key " + excerpt(name), "use another model");
    }
  }
}

}  // namespace pd::gguf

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

int Settings::drafting_layers() {
  return count("nextn_predict_layers", metadata().integer(key("block_count"), 1, kMaxCount) - 1);
}

std::vector<int> Settings::sizes(std::string_view name, int layers, int most, int least) {
  std::vector<int> sizes;
  if (!metadata().is_list(key(name))) {
    sizes.assign(layers, metadata().integer(key(name), least, most));
    return sizes;
  }
  const std::vector<float> listed = metadata().numbers(key(name));
  const auto usable = [&](double size) {
    return size >= least && size <= most && size == std::floor(size);
  };
  if (std::ssize(listed) != layers + drafting_layers() || !std::ranges::all_of(listed, usable)) {
    metadata().reject(key(name),
                      fmt::format("a whole number from {} to {} for each layer", least, most));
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

bool Settings::has_tensor(int layer, std::string_view name) const {
  return has_tensor(fmt::format("blk.{}.{}", layer, name));
}

int Settings::columns(int layer, std::string_view name, int most) const {
  const std::string whole = fmt::format("blk.{}.{}", layer, name);
  const auto found = parts_.tensors().find(whole);
  const bool usable = found != parts_.tensors().end() && found->second.shape.size() > 1;
  const int cols = usable ? found->second.shape.back() : 0;
  if (cols < 1 || cols > most) {
    fail("{} has no {} of 1 to {} columns; get a complete copy or another conversion", file(),
         whole, most);
  }
  return cols;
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

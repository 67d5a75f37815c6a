#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "model/config_rules.h"
#include "model/gguf/end_tokens.h"
#include "model/gguf/file.h"
#include "model/gguf/gguf.h"

namespace pd::gguf {
namespace {

constexpr std::string_view kRemedy = "use another model";

// Keys that change nothing in a model of ours, or that the tensors tell better.
constexpr std::array kIdleKeys = {"attention.layer_norm_epsilon", "rope.scaling.finetuned",
                                  "rope.scaling.original_context_length", "tensor_data_layout",
                                  "vocab_size"};

// Reads the keys under an architecture's name, and notes which, so that none goes unheeded.
class SpecReader {
 public:
  explicit SpecReader(const Parts& parts)
      : parts_(parts),
        metadata_(parts.first().metadata()),
        architecture_(metadata_.text("general.architecture").value_or("")) {}

  ModelSpec read() {
    if (architecture_ != "llama" && architecture_ != "qwen2" && architecture_ != "qwen3") {
      metadata_.refuse("the architecture " + excerpt(architecture_),
                       "use a model of one of llama, qwen2, qwen3");
    }
    read_sizes();
    read_tensor_features();
    read_windows();
    read_rope();
    refuse_other_keys();
    spec_.ropes = {rope_};
    for (const int window : windows_) {
      attention_.window = window;
      spec_.layers.push_back({attention_, mlp_});
    }
    return spec_;
  }

 private:
  const std::string& key(std::string_view name) {
    return *heeded_.insert(fmt::format("{}.{}", architecture_, name)).first;
  }

  void read_sizes() {
    spec_.hidden = metadata_.integer(key("embedding_length"), 1, kMaxWidth);
    mlp_.width = metadata_.integer(key("feed_forward_length"), 1, kMaxWidth);
    layers_ = metadata_.integer(key("block_count"), 1, kMaxCount);
    spec_.context = metadata_.integer(key("context_length"), 1, kMaxContext);
    spec_.norm_eps =
        static_cast<float>(metadata_.number(key("attention.layer_norm_rms_epsilon"), 0, 1));
    attention_.heads = metadata_.integer(key("attention.head_count"), 1, kMaxCount);
    const std::string& kv_heads = key("attention.head_count_kv");
    attention_.kv_heads = metadata_.integer(kv_heads, 1, kMaxCount, attention_.heads);
    if (attention_.heads % attention_.kv_heads != 0)
      metadata_.reject(kv_heads, "a divisor of head_count");

    const std::string& head_dim = key("attention.key_length");
    attention_.head_dim =
        metadata_.integer(head_dim, 0, kMaxWidth, spec_.hidden / attention_.heads);
    if (attention_.head_dim % 2 != 0 || attention_.head_dim == 0 ||
        attention_.head_dim > ModelSpec::kMaxHeadDim) {
      metadata_.reject(head_dim, fmt::format("an even number up to {}", ModelSpec::kMaxHeadDim));
    }
    for (const char* name : {"attention.value_length", "rope.dimension_count"}) {
      if (metadata_.integer(key(name), 0, kMaxWidth, attention_.head_dim) == attention_.head_dim)
        continue;
      metadata_.refuse(fmt::format("a {} other than the head size", key(name)), kRemedy);
    }
  }

  void read_tensor_features() {
    const Tensors& tensors = parts_.tensors();
    if (tensors.empty()) {
      fail("{} has no weights; it serves only `tokenize`", parts_.first().name());
    }
    const auto embedding = tensors.find("token_embd.weight");
    if (embedding == tensors.end() || embedding->second.shape.size() != 2 ||
        embedding->second.shape[0] < 1 || embedding->second.shape[0] > kMaxWidth) {
      fail("{} has no token_embd.weight of 1 to {} rows; name a whole model, and not an adapter",
           parts_.first().name(), kMaxWidth);
    }
    spec_.vocab = embedding->second.shape[0];
    spec_.tied_embeddings = !tensors.contains("output.weight");
    attention_.qkv_bias = architecture_ == "qwen2" || tensors.contains("blk.0.attn_q.bias");
    attention_.qk_norm = architecture_ == "qwen3";
  }

  // The pattern is a flag for each layer, or N for one full layer after every N - 1 that slide.
  void read_windows() {
    const int window = metadata_.integer(key("attention.sliding_window"), 0, kMaxContext, 0);
    windows_.assign(layers_, window);
    const std::string& pattern = key("attention.sliding_window_pattern");
    if (metadata_.is_list(pattern)) {
      const std::vector<float> slides = metadata_.numbers(pattern);
      if (slides.size() != windows_.size()) metadata_.reject(pattern, "one flag a layer");
      for (int layer = 0; layer < layers_; ++layer) {
        if (slides[layer] == 0) windows_[layer] = 0;
      }
    } else if (const int period = metadata_.integer(pattern, 0, kMaxCount, 0); period > 0) {
      for (int layer = period - 1; layer < layers_; layer += period) windows_[layer] = 0;
    }
  }

  void read_rope() {
    const double theta = metadata_.number(key("rope.freq_base"), 2, 1e15, 10000);
    const std::string_view type = metadata_.text(key("rope.scaling.type")).value_or("linear");
    double factor = 1;
    for (const char* name : {"rope.scale_linear", "rope.scaling.factor"}) {  // old, then new
      if (!metadata_.is_zero(key(name))) factor = metadata_.number(key(name), 1e-3, 1e6, factor);
    }
    rope_ = Rope::plain(attention_.head_dim, theta);
    if (type == "linear") {
      rope_.stretch_linearly(factor);
    } else if (type == "yarn") {
      read_yarn(theta, factor);
    } else if (type != "none") {
      metadata_.refuse("RoPE scaling of type " + excerpt(type),
                       "use a model with linear, yarn or none");
    }
    rope_.scale *= static_cast<float>(metadata_.number(key("rope.scaling.attn_factor"), 0, 1e3, 1));
    if (parts_.tensors().contains("rope_freqs.weight")) divide_frequencies();
  }

  void read_yarn(double theta, double factor) {
    Yarn yarn = {factor, metadata_.integer(key("rope.scaling.original_context_length"), 1,
                                           kMaxContext, spec_.context)};
    yarn.beta_fast =
        metadata_.number(key("rope.scaling.yarn_beta_fast"), 1e-6, 1e6, yarn.beta_fast);
    yarn.beta_slow =
        metadata_.number(key("rope.scaling.yarn_beta_slow"), 1e-6, 1e6, yarn.beta_slow);
    yarn.truncate = metadata_.flag(key("rope.scaling.yarn_truncate")).value_or(yarn.truncate);
    yarn.apply(theta, rope_, spec_.context);
    // Converters put either of config.json's keys here: attn_factor, which multiplies the usual
    // gain, or attention_factor, with which configs spell that gain out.
    const double usual = yarn.gain(1);
    const double given = metadata_.number(key("rope.scaling.yarn_attn_factor"), 0, 1e3, 1);
    rope_.scale = static_cast<float>(std::abs(given - usual) < 1e-3 ? given : usual * given);
  }

  // Llama 3.1's scaling comes as a divisor for each pair.
  void divide_frequencies() {
    std::vector<float> divisors(attention_.head_dim / 2);
    const Tensor& stored = parts_.require("rope_freqs.weight", {attention_.head_dim / 2});
    if (stored.file->is_stand_in()) return;
    convert(stored.bytes.data(), stored.type->scheme.scale_type, divisors.data(), DType::kF32,
            divisors.size());
    if (!std::ranges::all_of(divisors, [](float divisor) { return divisor >= 1e-3F; })) {
      damaged(parts_.first().name(), "has rope_freqs.weight values that are not positive");
    }
    for (std::size_t i = 0; i < divisors.size(); ++i) rope_.frequencies[i] /= divisors[i];
  }

  // Converters write 0 for a feature that is off, such as expert_count.
  void refuse_other_keys() {
    if (metadata_.flag(key("attention.causal")) == false) {
      metadata_.refuse("attention that is not causal", kRemedy);
    }
    for (const char* name : kIdleKeys) key(name);
    const std::string prefix = fmt::format("{}.", architecture_);
    for (const std::string_view name : metadata_.keys()) {
      if (name.starts_with(prefix) && !heeded_.contains(name) && !metadata_.is_zero(name)) {
        metadata_.refuse("the key " + excerpt(name), kRemedy);
      }
    }
  }

  const Parts& parts_;
  const Metadata& metadata_;
  std::string_view architecture_;
  std::set<std::string, std::less<>> heeded_;
  ModelSpec spec_;
  // What all layers have, and what differs.
  AttentionSpec attention_;
  MlpSpec mlp_;
  Rope rope_;
  int layers_ = 0;
  std::vector<int> windows_;
};

GenerationDefaults read_generation(const Metadata& metadata) {
  const auto number = [&](std::string_view name, double low, double high, double fallback) {
    const std::string key = fmt::format("general.sampling.{}", name);
    return static_cast<float>(metadata.number(key, low, high, fallback));
  };
  GenerationDefaults usual;
  if (metadata.has("general.sampling.temp")) usual = {.top_k = 0, .top_p = 1};
  const int top_k = metadata.integer("general.sampling.top_k", -1, kMaxContext, usual.top_k);
  return {.eos = read_eos(metadata),
          .temperature = number("temp", 0, 1e3, usual.temperature),
          .top_k = std::max(0, top_k),
          .top_p = number("top_p", 0, 1, usual.top_p),
          .min_p = number("min_p", 0, 1, 0),
          .repeat_penalty = number("penalty_repeat", 1e-3, 1e3, 1)};
}

}  // namespace

Config read_config(const std::filesystem::path& path, const MapFile& map) {
  const Parts parts(path, map);
  return read_checked(parts, [&] {
    return Config{.spec = SpecReader(parts).read(),
                  .dtype = DType::kF16,
                  .initializer_range = 0.02F,
                  .generation = read_generation(parts.first().metadata()),
                  .tensors = tensor_names()};
  });
}

}  // namespace pd::gguf

#include <algorithm>
#include <array>
#include <cmath>

#include "model/config_rules.h"
#include "model/gguf/end_tokens.h"
#include "model/gguf/feed_forwards.h"
#include "model/gguf/gguf.h"
#include "model/gguf/heads.h"
#include "model/gguf/mixers.h"
#include "model/gguf/settings.h"

namespace pd::gguf {
namespace {

class SpecReader {
 public:
  SpecReader(const Parts& parts, Config& config)
      : parts_(parts),
        settings_(parts),
        metadata_(settings_.metadata()),
        architecture_(settings_.architecture()),
        config_(config),
        spec_(config.spec) {}

  void read() {
    spec_.hidden = metadata_.integer(key("embedding_length"), 1, kMaxWidth);
    spec_.layers.resize(metadata_.integer(key("block_count"), 1, kMaxCount) -
                        settings_.drafting_layers());
    spec_.context = metadata_.integer(key("context_length"), 1, kMaxContext);
    read_epsilon();
    read_vocabulary();
    read_mixers();
    if (!attention_layers_.empty()) read_attention();
    if (spec_.position_bytes() == 0)
      metadata_.refuse("a model without any attention", "use another model");
    read_feed_forwards(settings_, spec_);
    read_embedding_and_head();
    read_pooling_type();
    settings_.refuse_other_keys();
    config_.tensors = architecture_.tensors;
  }

 private:
  const std::string& key(std::string_view name) { return settings_.key(name); }
  bool has(int layer, std::string_view tensor) const { return settings_.has_tensor(layer, tensor); }

  // Gemma's files lack the rows that have no token, so no key is to be trusted.
  void read_vocabulary() {
    const Tensors& tensors = parts_.tensors();
    if (tensors.empty()) fail("{} has no weights; it serves only `tokenize`", settings_.file());
    const auto embedding = tensors.find("token_embd.weight");
    if (embedding == tensors.end() || embedding->second.shape.size() != 2 ||
        embedding->second.shape[0] < 1 || embedding->second.shape[0] > kMaxWidth) {
      fail("{} has no token_embd.weight of 1 to {} rows; name a whole model, and not an adapter",
           settings_.file(), kMaxWidth);
    }
    spec_.vocab = embedding->second.shape[0];
  }

  // Some files of Nemotron have it under the key for another kind of norm.
  void read_epsilon() {
    const std::string& usual = key("attention.layer_norm_rms_epsilon");
    const bool other = architecture_.half_layers && !metadata_.has(usual);
    spec_.norm_eps = static_cast<float>(
        metadata_.number(other ? key("attention.layer_norm_epsilon") : usual, 0, 1));
  }

  void read_mixers() {
    for (int layer = 0; layer < spec_.layer_count(); ++layer) {
      if (const std::optional<Mixer> other = read_other_mixer(settings_, layer, spec_)) {
        spec_.layers[layer].mixer = *other;
      } else {
        attention_layers_.push_back(layer);
      }
    }
  }

  void read_attention() {
    read_head_counts();
    read_positions();
    share_kv();
    for (const int layer : attention_layers_) add_features(layer);
  }

  // A hybrid's other layers have 0.
  void read_head_counts() {
    const int layers = spec_.layer_count();
    const int least = architecture_.hybrid == Hybrid::kNone ? 1 : 0;
    constexpr const char* kKvHeads = "attention.head_count_kv";
    const std::vector<int> heads =
        settings_.sizes("attention.head_count", layers, kMaxCount, least);
    const std::vector<int> kv_heads =
        metadata_.has(key(kKvHeads)) ? settings_.sizes(kKvHeads, layers, kMaxCount, least) : heads;
    for (const int layer : attention_layers_) {
      if (heads[layer] == 0 || kv_heads[layer] == 0 || heads[layer] % kv_heads[layer] != 0) {
        metadata_.reject(key(kKvHeads), "a divisor of head_count");
      }
      spec_.layers[layer].mixer = AttentionSpec{heads[layer], kv_heads[layer]};
    }
  }

  // Each layer's window and RoPE, and the head size that goes with them.
  void read_positions() {
    const int layers = spec_.layer_count();
    const int window = metadata_.integer(key("attention.sliding_window"), 0, kMaxContext, 0);
    const std::vector<bool> slides =
        settings_.pattern("attention.sliding_window_pattern", layers, architecture_.window_period);
    const std::vector<bool> turns = layers_with_rope(slides);
    const Heads full = read_heads(
        settings_, spec_.hidden / spec_.attention(attention_layers_.front()).heads, spec_.context);
    const Heads local = architecture_.local_rope ? read_local_heads(settings_, full.size) : full;
    for (const int layer : attention_layers_) {
      AttentionSpec& attention = spec_.attention(layer);
      attention.window = slides[layer] ? window : 0;
      const Heads& heads = attention.window > 0 ? local : full;
      attention.head_dim = heads.size;
      attention.rope = add_rope(spec_, turns[layer] ? heads.rope : Rope());
      attention.query_growth = heads.query_growth;
    }
    config_.short_rope = full.short_rope;
    if (config_.short_rope) config_.short_rope->index = add_rope(spec_, full.rope);
  }

  std::vector<bool> layers_with_rope(const std::vector<bool>& slides) {
    if (architecture_.rope_needs_window) return slides;
    if (constexpr const char* kPattern = "attention.rope_pattern"; settings_.knows(kPattern)) {
      return settings_.pattern(kPattern, spec_.layer_count(), architecture_.rope_period);
    }
    // Despite its name, Granite's files use this to turn RoPE off.
    constexpr const char* kSwitch = "rope.scaling.finetuned";
    std::vector<bool> turns(slides.size(),
                            !settings_.knows(kSwitch) || !metadata_.is_zero(key(kSwitch)));
    return turns;
  }

  void share_kv() {
    constexpr const char* kShared = "attention.shared_kv_layers";
    const int layers = spec_.layer_count();
    const int first_shared = layers - settings_.count(kShared, layers - 1);
    std::array<std::optional<int>, 2> last_with_kv;  // of the full layers, and of the windowed
    for (const int layer : attention_layers_) {
      AttentionSpec& attention = spec_.attention(layer);
      std::optional<int>& source = last_with_kv[attention.window > 0];
      if (layer < first_shared) {
        source = layer;
      } else if (source && spec_.attention(*source).kv_heads == attention.kv_heads) {
        attention.kv_from = source;
      } else {
        metadata_.reject(key(kShared), "few enough that each follows a layer of its own kind");
      }
    }
  }

  void add_features(int layer) {
    AttentionSpec& a = spec_.attention(layer);
    a.qkv_bias = architecture_.qkv_bias || has(0, "attn_q.bias") || has(0, "attn_qkv.bias");
    a.out_bias = architecture_.out_bias;
    a.qk_norm = architecture_.qk_norm;
    a.v_norm = architecture_.v_norm && !a.kv_from;
    a.v_from_k = architecture_.v_from_k && !a.kv_from && !has(layer, "attn_v.weight") &&
                 !has(layer, "attn_qkv.weight");
    a.sinks = architecture_.sinks;
    a.gated = architecture_.gated_attention;
    a.score_scale = architecture_.score_scale ? architecture_.score_scale(spec_, a)
                                              : settings_.factor("attention.scale");
    if (architecture_.constant_qk_norm) {
      a.score_scale = a.scale() * constant(layer, "attn_q_norm") * constant(layer, "attn_k_norm");
    }
    LayerSpec& whole = spec_.layers[layer];
    if (architecture_.output_norms) {
      whole.output_norm_eps = architecture_.output_norm_eps.value_or(spec_.norm_eps);
    }
    whole.scaled = architecture_.layer_scale && has(layer, "layer_output_scale.weight");
  }

  // The one number in a norm's weights. A folder has it as a setting, and so must the spec, for the
  // two to be known as one model.
  float constant(int layer, std::string_view norm) const {
    const std::string name = fmt::format("blk.{}.{}.weight", layer, norm);
    const std::vector<float> weights = settings_.vector(name, spec_.attention(layer).head_dim);
    const float first = weights.front();
    if (first < 1e-6F || first > 1e6F || std::ranges::count(weights, first) < std::ssize(weights)) {
      metadata_.refuse(fmt::format("a {} that is not one positive number throughout", name),
                       "get another conversion");
    }
    return first;
  }

  void read_embedding_and_head() {
    spec_.embedding_norm = architecture_.embedding_norm;
    spec_.embedding_scale = architecture_.embedding_scale
                                ? std::sqrt(static_cast<float>(spec_.hidden))
                                : settings_.factor("embedding_scale").value_or(1);
    if (const int width = settings_.count("embedding_length_per_layer_input", kMaxLayerInput);
        width > 0) {
      add_layer_inputs(spec_, width, architecture_.activation);
    }
    fold_branch_scale(spec_, settings_.factor("residual_scale").value_or(1));

    spec_.tied_embeddings = !settings_.has_tensor("output.weight");
    const float scale = settings_.factor("logit_scale").value_or(1);
    config_.logit_scale = architecture_.logit_scale_divides ? 1 / scale : scale;
    spec_.logit_cap = settings_.factor("final_logit_softcapping").value_or(0);
  }

  // 0 is none. The files do not say whether to normalise; llama.cpp does.
  void read_pooling_type() {
    using enum Pooling::Mode;
    constexpr std::array kModes = {kMean, kFirst, kLast};
    const int type = metadata_.integer(key("pooling_type"), 0, 4, 0);
    if (type == 4) metadata_.refuse("a reranker's pooling_type", "use another model");
    if (type > 0) config_.embed_with({.modes = {kModes[type - 1]}, .normalised = true});
  }

  const Parts& parts_;
  Settings settings_;
  const Metadata& metadata_;
  const Architecture& architecture_;
  Config& config_;
  ModelSpec& spec_;
  std::vector<int> attention_layers_;  // of the plain kind
};

GenerationDefaults read_generation(const Metadata& metadata) {
  const auto number = [&](std::string_view name, double low, double high, double fallback) {
    const std::string key = fmt::format("general.sampling.{}", name);
    return static_cast<float>(metadata.number(key, low, high, fallback));
  };
  GenerationDefaults usual;
  if (metadata.has("general.sampling.temp")) usual = {.top_k = 0, .top_p = 1};
  const int top_k = metadata.integer("general.sampling.top_k", -1, kMaxContext, usual.top_k);
  std::vector<Token> suppressed;
  for (const float id : metadata.numbers("tokenizer.ggml.suppress_tokens")) {
    if (id >= 0 && id <= kMaxWidth) suppressed.push_back(static_cast<Token>(id));
  }
  return {.eos = read_eos(metadata),
          .temperature = number("temp", 0, 1e3, usual.temperature),
          .top_k = std::max(0, top_k),
          .top_p = number("top_p", 0, 1, usual.top_p),
          .min_p = number("min_p", 0, 1, 0),
          .repeat_penalty = number("penalty_repeat", 1e-3, 1e3, 1),
          .suppressed = std::move(suppressed)};
}

}  // namespace

Config read_config(const std::filesystem::path& path, const MapFile& map) {
  const Parts parts(path, map);
  return read_checked(parts, [&] {
    Config config = {.dtype = DType::kF16, .initializer_range = 0.02F};
    SpecReader(parts, config).read();
    config.generation = read_generation(parts.first().metadata());
    return config;
  });
}

}  // namespace pd::gguf

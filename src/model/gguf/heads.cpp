#include "model/gguf/heads.h"

#include <cmath>

#include "model/config_rules.h"

namespace pd::gguf {
namespace {

// The windowed layers' keys are those of the others, with a suffix.
Heads read_plain_heads(Settings& settings, const std::string& suffix, int usual_size,
                       double theta) {
  const Metadata& metadata = settings.metadata();
  const std::string& size_key = settings.key("attention.key_length" + suffix);
  const int size = metadata.integer(size_key, 0, kMaxWidth, usual_size);
  if (size % 2 != 0 || size == 0 || size > ModelSpec::kMaxHeadDim) {
    metadata.reject(size_key, fmt::format("an even number up to {}", ModelSpec::kMaxHeadDim));
  }
  const auto require_size = [&](const std::string& key) {
    if (metadata.integer(key, 0, kMaxWidth, size) == size) return;
    metadata.refuse(fmt::format("a {} other than the head size", key), "use another model");
  };
  require_size(settings.key("attention.value_length" + suffix));
  const std::string& turned_key = settings.key("rope.dimension_count" + suffix);
  if (settings.architecture().half_layers) return {size};
  if (!settings.architecture().partial_rope) require_size(turned_key);
  const int turned = metadata.integer(turned_key, 2, size, size);
  if (turned % 2 != 0) metadata.reject(turned_key, "an even number");
  return {size, Rope::plain(turned, theta)};
}

void stretch_by_yarn(Settings& settings, Yarn yarn, double theta, Rope& rope, int& context) {
  const Metadata& metadata = settings.metadata();
  const auto key = [&](const char* name) {
    return settings.key(fmt::format("rope.scaling.yarn_{}", name));
  };
  yarn.beta_fast = metadata.number(key("beta_fast"), 1e-6, 1e6, yarn.beta_fast);
  yarn.beta_slow = metadata.number(key("beta_slow"), 1e-6, 1e6, yarn.beta_slow);
  yarn.truncate = metadata.flag(key("truncate")).value_or(settings.architecture().yarn_truncate);
  yarn.apply(theta, rope, context);
  // This is config.json's mscale_all_dim. Its mscale is not written, and is 1 in every model.
  const double all_dim = settings.factor("rope.scaling.yarn_log_multiplier").value_or(0);
  // Converters put either of config.json's keys here: attn_factor, which multiplies the usual
  // gain, or attention_factor, with which configs spell that gain out.
  const double usual = yarn.gain(1) / yarn.gain(all_dim);
  const double given = metadata.number(key("attn_factor"), 0, 1e3, 1);
  rope.scale = static_cast<float>(std::abs(given - usual) < 1e-3 ? given : usual * given);
}

// The tensor has a divisor for each pair. A huge one stands for a pair that does not turn.
Rope divided_by(const Settings& settings, std::string_view tensor, Rope rope) {
  const std::vector<float> divisors = settings.vector(tensor, rope.dim() / 2);
  for (std::size_t i = 0; i < divisors.size(); ++i) {
    if (std::isnan(divisors[i]) || divisors[i] < 1e-3F) {
      damaged(settings.file(), fmt::format("has {} values that are not positive", tensor));
    }
    rope.frequencies[i] = divisors[i] > 1e20F ? 0 : rope.frequencies[i] / divisors[i];
  }
  return rope;
}

}  // namespace

Heads read_heads(Settings& settings, int usual_size, int& context) {
  const Metadata& metadata = settings.metadata();
  const double theta = metadata.number(settings.key("rope.freq_base"), 2, 1e15, 10000);
  Heads heads = read_plain_heads(settings, "", usual_size, theta);
  Rope& rope = heads.rope;

  const std::string& original_key = settings.key("rope.scaling.original_context_length");
  const int original = metadata.is_zero(original_key)
                           ? context
                           : metadata.integer(original_key, 1, kMaxContext, context);
  double factor = 1;
  for (const char* name : {"rope.scale_linear", "rope.scaling.factor"}) {  // old, then new
    const std::string& key = settings.key(name);
    if (!metadata.is_zero(key)) factor = metadata.number(key, 1e-3, 1e6, factor);
  }
  const std::string_view type = metadata.text(settings.key("rope.scaling.type")).value_or("linear");
  const bool longrope = settings.architecture().longrope &&
                        (type == "longrope" || settings.has_tensor("rope_factors_long.weight") ||
                         settings.has_tensor("rope_factors_short.weight"));
  if (type == "linear") {
    rope.stretch_linearly(factor);
  } else if (type == "yarn") {
    stretch_by_yarn(settings, {factor, original}, theta, rope, context);
  } else if (type != "none" && !(type == "longrope" && longrope)) {
    metadata.refuse("RoPE scaling of type " + excerpt(type),
                    "use a model with linear, yarn or none");
  }
  rope.scale *=
      static_cast<float>(metadata.number(settings.key("rope.scaling.attn_factor"), 0, 1e3, 1));
  // Llama 3.1's scaling, or Gemma 4's proportional RoPE.
  if (settings.has_tensor("rope_freqs.weight")) {
    rope = divided_by(settings, "rope_freqs.weight", rope);
  }
  if (longrope) {
    heads.short_rope = {.context = original,
                        .rope = divided_by(settings, "rope_factors_short.weight", rope)};
    rope = divided_by(settings, "rope_factors_long.weight", rope);
  }
  if (const auto gain = settings.factor("attention.temperature_scale")) {
    heads.query_growth = {*gain, original};
  }
  return heads;
}

Heads read_local_heads(Settings& settings, int usual_size) {
  const double theta =
      settings.metadata().number(settings.key("rope.freq_base_swa"), 2, 1e15, 10000);
  return read_plain_heads(settings, "_swa", usual_size, theta);
}

}  // namespace pd::gguf

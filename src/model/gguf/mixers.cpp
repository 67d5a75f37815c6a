#include "model/gguf/mixers.h"

#include <cmath>

namespace pd::gguf {
namespace {

int size_under(Settings& settings, std::string_view name, int least, int most) {
  return settings.metadata().integer(settings.key(name), least, most);
}

LinearAttentionSpec read_linear_attention(Settings& settings, float eps) {
  const Architecture& architecture = settings.architecture();
  constexpr int kMaxDim = LinearAttentionSpec::kMaxDim;
  LinearAttentionSpec spec = {
      .heads = size_under(settings, "ssm.time_step_rank", 1, kMaxCount),
      .key_heads = size_under(settings, "ssm.group_count", 1, kMaxCount),
      .key_dim = size_under(settings, "ssm.state_size", 1, kMaxDim),
      .taps = size_under(settings, "ssm.conv_kernel", 2, ConvSpec::kMaxTaps),
      .norm_eps = eps};
  const int width = size_under(settings, "ssm.inner_size", 1, spec.heads * kMaxDim);
  if (width % spec.heads != 0 || spec.heads % spec.key_heads != 0) {
    settings.metadata().reject(settings.key("ssm.time_step_rank"),
                               "a divisor of inner_size and a multiple of group_count");
  }
  spec.norm_size = spec.value_dim = width / spec.heads;
  spec.tiled = architecture.tiled_heads && spec.key_heads > 1 && spec.key_heads < spec.heads;
  if (architecture.hybrid == Hybrid::kMamba2) {
    spec.rule = LinearAttentionSpec::Rule::kMamba2;
    spec.norm_size = width / (architecture.norm_by_group ? spec.key_heads : 1);
  }
  return spec;
}

LatentAttentionSpec read_latent_attention(Settings& settings, ModelSpec& model) {
  const Metadata& metadata = settings.metadata();
  constexpr int kMaxDim = ModelSpec::kMaxHeadDim;
  const auto even = [&](std::string_view name, int most) {
    const int size = size_under(settings, name, 2, most);
    if (size % 2 != 0) metadata.reject(settings.key(name), "an even number");
    return size;
  };
  // Files that have kv_b whole give the heads' sizes under the plain keys.
  const auto head_size = [&](const std::string& name, int least, int most) {
    settings.key(name);
    return size_under(settings, metadata.has(settings.key(name + "_mla")) ? name + "_mla" : name,
                      least, most);
  };
  settings.key("attention.head_count_kv");
  LatentAttentionSpec spec = {.heads = size_under(settings, "attention.head_count", 1, kMaxCount),
                              .q_rank = settings.count("attention.q_lora_rank", kMaxWidth),
                              .latent = even("attention.kv_lora_rank", kMaxDim - 2)};
  spec.rope_dim = even("rope.dimension_count", kMaxDim - spec.latent);
  const int key_dim = head_size("attention.key_length", spec.rope_dim + 1, spec.rope_dim + kMaxDim);
  spec.plain_dim = key_dim - spec.rope_dim;
  spec.value_dim = head_size("attention.value_length", 1, kMaxDim);
  const double theta = metadata.number(settings.key("rope.freq_base"), 2, 1e15, 10000);
  spec.rope = add_rope(model, Rope::plain(spec.rope_dim, theta));
  spec.score_scale = 1 / std::sqrt(static_cast<float>(key_dim));
  return spec;
}

}  // namespace

std::optional<Mixer> read_other_mixer(Settings& settings, int layer, ModelSpec& spec) {
  const Architecture& architecture = settings.architecture();
  if (architecture.hybrid == Hybrid::kLatentAttention) return read_latent_attention(settings, spec);
  if (architecture.hybrid == Hybrid::kNone || settings.has_tensor(layer, "attn_output.weight"))
    return {};
  if (architecture.hybrid == Hybrid::kShortConv) {
    return ShortConvSpec{
        {spec.hidden, size_under(settings, "shortconv.l_cache", 2, ConvSpec::kMaxTaps)}};
  }
  if (architecture.half_layers && !settings.has_tensor(layer, "ssm_out.weight")) return Absent();
  return read_linear_attention(settings, spec.norm_eps);
}

}  // namespace pd::gguf

#include "model/spec_identity.h"

#include <nlohmann/json.hpp>

// Structured bindings make a new field fail to compile until it is listed here.
namespace pd {
namespace {

Json identity_of(Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return "silu";
    case Activation::kGelu:
      return "gelu";
    case Activation::kClampedSilu:
      return "clamped_silu";
    case Activation::kSquaredRelu:
      return "squared_relu";
  }
  return nullptr;
}

Json identity_of(const AttentionSpec& attention) {
  const auto& [heads, kv_heads, head_dim, window, rope, score_scale, query_growth, kv_from,
               qkv_bias, out_bias, qk_norm, v_norm, v_from_k, sinks, gated] = attention;
  const auto& [gain, period] = query_growth;
  return {{"kind", "attention"},
          {"heads", heads},
          {"kv_heads", kv_heads},
          {"head_dim", head_dim},
          {"window", window},
          {"rope", rope},
          {"score_scale", attention.scale()},
          {"query_gain", gain},
          {"query_period", period},
          {"kv_from", kv_from.value_or(-1)},
          {"qkv_bias", qkv_bias},
          {"out_bias", out_bias},
          {"qk_norm", qk_norm},
          {"v_norm", v_norm},
          {"v_from_k", v_from_k},
          {"sinks", sinks},
          {"gated", gated}};
}

Json identity_of(const LatentAttentionSpec& attention) {
  const auto& [heads, q_rank, latent, rope_dim, plain_dim, value_dim, rope, score_scale] =
      attention;
  return {{"kind", "latent_attention"}, {"heads", heads},       {"q_rank", q_rank},
          {"latent", latent},           {"rope_dim", rope_dim}, {"plain_dim", plain_dim},
          {"value_dim", value_dim},     {"rope", rope},         {"score_scale", score_scale}};
}

Json identity_of(const LinearAttentionSpec& attention) {
  const auto& [rule, heads, key_heads, key_dim, value_dim, taps, tiled, norm_size, norm_eps] =
      attention;
  return {{"kind", rule == LinearAttentionSpec::Rule::kDelta ? "delta_net" : "mamba2"},
          {"heads", heads},
          {"key_heads", key_heads},
          {"key_dim", key_dim},
          {"value_dim", value_dim},
          {"taps", taps},
          {"heads_in_gguf_order", tiled},
          {"norm_size", norm_size},
          {"norm_eps", norm_eps}};
}

Json identity_of(const ShortConvSpec& mixer) {
  const auto& [conv] = mixer;
  const auto& [channels, taps] = conv;
  return {{"kind", "short_conv"}, {"channels", channels}, {"taps", taps}};
}

Json identity_of(Absent /*half*/) { return {{"kind", "absent"}}; }

Json identity_of(const MlpSpec& mlp) {
  const auto& [width, activation] = mlp;
  return {{"kind", "mlp"}, {"width", width}, {"activation", identity_of(activation)}};
}

Json identity_of(const ExpertsSpec& experts) {
  const auto& [count, chosen, each, normalised, bias, dense, sigmoid, scale, shared, shared_gated] =
      experts;
  return {{"kind", "experts"},
          {"count", count},
          {"chosen", chosen},
          {"each", identity_of(each)},
          {"normalised", normalised},
          {"bias", bias},
          {"dense", dense ? identity_of(*dense) : Json()},
          {"sigmoid", sigmoid},
          {"scale", scale},
          {"shared", shared ? identity_of(*shared) : Json()},
          {"shared_gated", shared_gated}};
}

Json identity_of(const LayerInputSpec& input) {
  const auto& [width, activation, projection_eps, table_scale] = input;
  return {{"width", width},
          {"activation", identity_of(activation)},
          {"projection_eps", projection_eps},
          {"table_scale", table_scale}};
}

}  // namespace

Json spec_identity(const ModelSpec& spec) {
  const auto& [vocab, hidden, context, norm_eps, embedding_norm, embedding_scale, layer_input,
               ropes, layers, tied_embeddings, logit_cap, embeds, kv_type] = spec;
  Json identity = {{"vocab", vocab},
                   {"hidden", hidden},
                   {"norm_eps", norm_eps},
                   {"embedding_norm", embedding_norm},
                   {"embedding_scale", embedding_scale},
                   {"layer_input", layer_input ? identity_of(*layer_input) : Json()},
                   {"head", {{"tied", tied_embeddings}, {"logit_cap", logit_cap}}}};
  if (embeds) identity["head"] = "none";
  for (const auto& [frequencies, scale] : ropes) {
    identity["ropes"].push_back({{"frequencies", frequencies}, {"scale", scale}});
  }
  const auto of_kind = [](const auto& kind) { return identity_of(kind); };
  for (const auto& [mixer, feed_forward, output_norm_eps, scaled] : layers) {
    identity["layers"].push_back(
        {{"mixer", std::visit(of_kind, mixer)},
         {"feed_forward", std::visit(of_kind, feed_forward)},
         {"output_norm_eps", output_norm_eps ? Json(*output_norm_eps) : Json()},
         {"scaled", scaled}});
  }
  return identity;
}

std::string spec_identity_text(const ModelSpec& spec) {
  return spec_identity(spec).dump() + (spec.kv_type == KvType::kQ8 ? " q8" : "");
}

}  // namespace pd

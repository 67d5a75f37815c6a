// The configs of the families with recurrent layers or latent attention.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "model/model.h"
#include "model/spec_identity.h"
#include "support/support.h"

namespace pd {
namespace {

ModelSpec spec_in(const std::string& json) {
  const test::TempDir dir;
  dir.write("config.json", json);
  return read_config(dir.path()).spec;
}

Json patched_family(const std::string& name, const std::string& change) {
  Json config = read_json_object(test::fixture("families/" + name) / "config.json");
  config.merge_patch(Json::parse(change));
  return config;
}

std::string qwen35(const std::string& type, const std::string& sizes) {
  return fmt::format(R"({{"model_type": "{0}", "text_config": {{"model_type": "{0}_text",
      "attn_output_gate": true, "full_attention_interval": 4, "mlp_only_layers": [],
      "mtp_num_hidden_layers": 1, "rope_parameters": {{"mrope_interleaved": true,
      "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 1e7,
      "partial_rotary_factor": 0.25}}, {1}}}}})",
                     type, sizes);
}

// A letter for each layer: "*" for attention, and any other for `recurrent`.
std::string with_layers(Json config, std::string_view letters, const char* recurrent) {
  for (const char letter : letters)
    config["layer_types"].push_back(letter == '*' ? "full_attention" : recurrent);
  config["num_hidden_layers"] = letters.size();
  return config.dump();
}

std::string granite4(const std::string& sizes) {
  Json config = Json::parse(R"({"model_type": "granitemoehybrid", "vocab_size": 100352,
      "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_proj_bias": false,
      "position_embedding_type": "nope", "tie_word_embeddings": true, )" +
                            sizes + "}");
  return with_layers(config, "MMMMM*MMMMMMMMM*MMMMMMMMM*MMMMMMMMM*MMMM", "mamba");
}

struct Published {
  double billions = 0;  // of weights, without those for images and for drafting
  int position_bytes = 0;
  double state_mib = 0;
  std::string config;
};

TEST(Hybrids, PublishedSizes) {
  const std::vector<Published> models = {
      {0.75, 12288, 19.3, qwen35("qwen3_5", R"("hidden_size": 1024, "intermediate_size": 3584,
          "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
          "linear_num_value_heads": 16, "tie_word_embeddings": true)")},
      {1.88, 12288, 19.3, qwen35("qwen3_5", R"("hidden_size": 2048, "intermediate_size": 6144,
          "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
          "linear_num_value_heads": 16, "tie_word_embeddings": true)")},
      {4.2, 32768, 50.25, qwen35("qwen3_5", R"("hidden_size": 2560, "intermediate_size": 9216,
          "tie_word_embeddings": true)")},
      {8.95, 32768, 50.25, qwen35("qwen3_5", R"("hidden_size": 4096)")},
      {26.9, 65536, 149.6, qwen35("qwen3_5", R"("hidden_size": 5120, "intermediate_size": 17408,
          "num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48,
          "output_gate_type": "swish")")},
      {34.7, 20480, 62.8, qwen35("qwen3_5_moe", R"("num_experts": 256)")},
      {122, 24576, 149.1, qwen35("qwen3_5_moe", R"("hidden_size": 3072, "num_hidden_layers": 48,
          "num_attention_heads": 32, "linear_num_value_heads": 64, "moe_intermediate_size": 1024,
          "shared_expert_intermediate_size": 1024)")},
      {79.7, 24576, 75.4, R"({"model_type": "qwen3_next", "vocab_size": 151936, "hidden_size": 2048,
          "num_hidden_layers": 48, "num_attention_heads": 16, "num_experts": 512,
          "rope_scaling": null, "use_sliding_window": false})"},
      {31.6, 6144, 47.6, R"({"model_type": "nemotron_h", "vocab_size": 131072, "hidden_size": 2688,
          "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
          "num_attention_heads": 32, "num_key_value_heads": 2, "mamba_num_heads": 64, "expand": 2,
          "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
          "moe_shared_expert_intermediate_size": 3712, "n_group": 1, "topk_group": 1,
          "routed_scaling_factor": 2.5, "partial_rotary_factor": 1.0, "sliding_window": null,
          "use_bias": false, "time_step_limit": [0.0, Infinity]})"},
      {3.19, 8192, 73.8, granite4(R"("hidden_size": 2048, "shared_intermediate_size": 8192,
          "num_attention_heads": 32, "num_key_value_heads": 8, "mamba_n_heads": 64,
          "num_local_experts": 0, "num_experts_per_tok": 0)")},
      {6.94, 8192, 55.4, granite4(R"("hidden_size": 1536, "intermediate_size": 512,
          "num_attention_heads": 12, "num_key_value_heads": 4, "mamba_n_heads": 48,
          "num_local_experts": 64, "num_experts_per_tok": 6)")},
      {32.2, 16384, 147.5, granite4(R"("hidden_size": 4096, "intermediate_size": 768,
          "shared_intermediate_size": 1536, "num_attention_heads": 32, "num_key_value_heads": 8,
          "mamba_n_heads": 128, "num_local_experts": 72, "num_experts_per_tok": 10)")},
      {0.354, 12288, 0.078, R"({"model_type": "lfm2", "vocab_size": 65536, "hidden_size": 1024,
          "block_ff_dim": 6656, "num_hidden_layers": 16, "num_attention_heads": 16,
          "conv_bias": false, "full_attn_idxs": [2, 5, 8, 10, 12, 14]})"},
      {1.17, 12288, 0.156, R"({"model_type": "lfm2", "vocab_size": 65536, "hidden_size": 2048,
          "num_hidden_layers": 16, "num_attention_heads": 32,
          "full_attn_idxs": [2, 5, 8, 10, 12, 14]})"},
      {8.34, 12288, 0.281,
       with_layers({{"model_type", "lfm2_moe"},
                    {"vocab_size", 65536},
                    {"hidden_size", 2048},
                    {"num_attention_heads", 32}},
                   "cc*ccc*ccc*ccc*ccc*cc*cc", "conv")},
      {29.9, 47 * 576 * 2, 0, R"({"model_type": "glm4_moe_lite", "vocab_size": 154880,
          "hidden_size": 2048, "num_hidden_layers": 47, "num_attention_heads": 20, "n_group": 1,
          "topk_group": 1, "topk_method": "noaux_tc", "n_routed_experts": 64,
          "num_nextn_predict_layers": 1, "partial_rotary_factor": 1.0, "rope_scaling": null})"}};
  for (const auto& [billions, position_bytes, state_mib, config] : models) {
    SCOPED_TRACE(config);
    const ModelSpec spec = spec_in(config);
    const std::size_t weights =
        spec.layer_parameters() + spec.embedding_parameters() * (spec.tied_embeddings ? 1 : 2);
    EXPECT_NEAR(static_cast<double>(weights) / 1e9, billions, billions / 100);
    EXPECT_EQ(spec.position_bytes(), position_bytes);
    EXPECT_NEAR(static_cast<double>(spec.state_bytes()) / (1 << 20), state_mib, state_mib / 100);
  }
}

TEST(Hybrids, ALayerKeepsKvOrAStateOrNothing) {
  const ModelSpec spec = spec_in(patched_family("nemotron_h", "{}").dump());  // MEM*E-M-
  EXPECT_THAT(spec.kv_widths(), testing::ElementsAre(0, 0, 0, 64, 0, 0, 0, 0));
  EXPECT_EQ(spec.state_size(0), 3 * (2 * 2 * 18 + 6 * 22) + 6 * 18 * 22);
  EXPECT_EQ(spec.state_size(1) + spec.state_size(3), 0);
  EXPECT_EQ(spec.last_kv_layer(), 6);
}

TEST(Hybrids, NemotronsTwoSpellingsAgree) {
  const auto identity = [](const char* change) {
    return spec_identity(spec_in(patched_family("nemotron_h", change).dump()));
  };
  EXPECT_EQ(identity("{}"), identity(R"({"hybrid_override_pattern": null,
      "time_step_limit": [0, {"__float__": "Infinity"}], "layers_block_type":
      ["mamba", "moe", "linear_attention", "attention", "moe", "mlp", "mamba", "mlp"]})"));
}

TEST(Hybrids, TheSpecCountsWhatIsLoaded) {
  for (const char* name :
       {"lfm2_moe", "qwen3_next", "granite_hybrid", "nemotron_h", "glm4_moe_lite"}) {
    const auto model = load_model({}, read_config(test::fixture("families") / name),
                                  {.type = DType::kF32, .random = true});
    const ModelSpec& spec = model->spec;
    EXPECT_EQ(model->bytes_per_token(),
              4 * (spec.active_parameters() + spec.embedding_parameters()))
        << name;
  }
}

TEST(Hybrids, RefuseByNameWhatWouldChangeTheArithmetic) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"qwen3_5", R"({"model_type": "qwen4_exp_text"})", "\"qwen4_exp_text\" is not supported"},
      {"qwen3_5", R"({"model_type": "inkling2_loop"})", "\"inkling2_loop\" is not supported"},
      {"glm4_moe_lite", R"({"model_type": "deepseek_v4"})", "\"deepseek_v4\" is not supported"},
      {"qwen3_5", R"({"output_gate_type": "sigmoid"})", "output_gate_type"},
      {"qwen3_5", R"({"attn_output_gate": false})", "attn_output_gate"},
      {"qwen3_5", R"({"linear_num_key_heads": 4})", "linear_num_key_heads"},
      {"qwen3_5", R"({"full_attention_interval": 5})", "without any attention"},
      {"qwen3_next", R"({"layer_types": ["moe", "sliding_attention", "conv"]})", "layer_types"},
      {"nemotron_h", R"({"hybrid_override_pattern": "M*W"})", "hybrid_override_pattern"},
      {"nemotron_h", R"({"moe_latent_size": 32})", "moe_latent_size"},
      {"nemotron_h", R"({"mlp_hidden_act": "silu"})", "mlp_hidden_act"},
      {"nemotron_h", R"({"time_step_limit": [0.001, 100]})", "time_step_limit"},
      {"granite_hybrid", R"({"mamba_proj_bias": true})", "mamba_proj_bias"},
      {"granite_hybrid", R"({"mamba_d_head": 32})", "mamba_head_dim"},
      {"lfm2", R"({"conv_bias": true})", "conv_bias"},
      {"lfm2", R"({"conv_L_cache": 9})", "conv_L_cache"},
      {"glm4_moe_lite", R"({"n_group": 2})", "groups of experts"},
      {"glm4_moe_lite", R"({"scoring_func": "softmax"})", "scoring_func"},
      {"glm4_moe_lite", R"({"attention_bias": true})", "attention_bias"}};
  for (const auto& [family, change, cause] : cases) {
    const std::string config = patched_family(family, change).dump();
    EXPECT_THAT(test::error_of([&] { spec_in(config); }), testing::HasSubstr(cause));
  }
}

}  // namespace
}  // namespace pd

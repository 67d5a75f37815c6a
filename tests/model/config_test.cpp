#include "model/config.h"

#include "support/support.h"

namespace pd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// A later key replaces an earlier one.
Config config_with(const std::string& keys, const std::string& generation = "") {
  const test::TempDir dir;
  dir.write("config.json",
            "\xEF\xBB\xBF{\r\n"
            R"("model_type": "llama", "vocab_size": 20, "hidden_size": 96,
      "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 4, )" +
                keys + "}");
  if (!generation.empty()) dir.write("generation_config.json", generation);
  return read_config(dir.path());
}

TEST(Config, HeadSizeIsExplicitOrDerived) {
  EXPECT_EQ(config_with(R"("head_dim": 32)").spec.q_dim(), 128);
  EXPECT_EQ(config_with(R"("head_dim": null)").spec.head_dim, 24);
  EXPECT_EQ(config_with(R"("model_type": "qwen3")").spec.head_dim, 128);
}

TEST(Config, OldAndNewRopeSpellingsAgree) {
  const auto rope = [](const std::string& keys) { return config_with(keys).spec.rope.frequencies; };
  const std::string llama3 = R"("factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                                "original_max_position_embeddings": 64})";
  const auto old_way =
      rope(R"("rope_theta": 750000, "rope_scaling": {"type": "llama3", )" + llama3);
  EXPECT_EQ(rope(R"("rope_theta": 750000, "rope_scaling": {"rope_type": "llama3", )" + llama3),
            old_way);
  EXPECT_EQ(rope(R"("rope_parameters": {"rope_theta": 750000, "rope_type": "llama3", )" + llama3),
            old_way);
  EXPECT_NE(rope(R"("rope_theta": 750000)"), old_way);
  EXPECT_EQ(rope(R"("rope_theta": 750000)"), rope(R"("rope_parameters": {"rope_theta": 750000})"));
}

TEST(Config, YarnLengthensTheContext) {
  EXPECT_EQ(config_with(
                R"("max_position_embeddings": 100, "rope_scaling": {"type": "yarn", "factor": 4})")
                .spec.context,
            400);
}

TEST(Config, Windows) {
  const auto windows = [](const std::string& keys) { return config_with(keys).spec.windows; };
  const std::string qwen =
      R"("model_type": "qwen2", "sliding_window": 9, "max_window_layers": 2, )";
  EXPECT_THAT(windows(R"("sliding_window": 9)"), ElementsAre(0, 0, 0));
  EXPECT_THAT(windows(R"("model_type": "mistral")"), ElementsAre(4096, 4096, 4096));
  EXPECT_THAT(windows(R"("model_type": "mistral", "sliding_window": null)"), ElementsAre(0, 0, 0));
  EXPECT_THAT(windows(qwen + R"("use_sliding_window": false)"), ElementsAre(0, 0, 0));
  EXPECT_THAT(windows(qwen + R"("use_sliding_window": true)"), ElementsAre(0, 0, 9));
  EXPECT_THAT(windows(qwen + R"("use_sliding_window": true,
      "layer_types": ["sliding_attention", "full_attention", "full_attention"])"),
              ElementsAre(9, 0, 0));
}

TEST(Config, GenerationDefaults) {
  const GenerationDefaults sampled =
      config_with(
          R"("eos_token_id": 2)",
          R"({"eos_token_id": [7, 9], "do_sample": true, "temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25})")
          .generation;
  EXPECT_THAT(sampled.eos, ElementsAre(2, 7, 9));
  EXPECT_EQ(sampled.temperature, 0.5F);
  EXPECT_EQ(sampled.top_k, 50);
  EXPECT_EQ(sampled.top_p, 0.75F);
  EXPECT_EQ(sampled.repeat_penalty, 1.25F);
  EXPECT_EQ(
      config_with(R"("eos_token_id": null)", R"({"temperature": 0.5})").generation.temperature, 0);
}

TEST(Config, RefusesByName) {
  for (const auto& [keys, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("model_type": "gemma3")",
            R"("gemma3" is not supported; use a model of one of llama)"},
           {R"("hidden_act": "gelu")", "gelu"},
           {R"("attention_bias": true)", "attention_bias"},
           {R"("quantization_config": {})", "quantised"},
           {R"("rope_scaling": {"type": "longrope"})", "longrope"},
           {R"("rope_scaling": {"type": "linear"})", R"("factor" is missing)"},
           {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {R"("num_key_value_heads": 3)", "divisor"},
           {R"("head_dim": 7)", "even"},
           {R"("hidden_size": "96")", "hidden_size"},
           {R"("vocab_size": 1e18)", "vocab_size"},
           {R"("num_hidden_layers": 0)", "num_hidden_layers"},
           {R"("eos_token_id": "</s>")", "eos_token_id"}}) {
    const std::string text = keys;
    EXPECT_THAT(test::error_of([&] { config_with(text); }), HasSubstr(cause));
  }
}

}  // namespace
}  // namespace pd

#include "model/config.h"

#include <cmath>

#include "base/files.h"
#include "support/mutator.h"
#include "support/specs.h"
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
  EXPECT_EQ(config_with(R"("head_dim": 32)").spec.attention(0).q_dim(), 128);
  EXPECT_EQ(config_with(R"("head_dim": null)").spec.attention(0).head_dim, 24);
  EXPECT_EQ(config_with(R"("model_type": "qwen3")").spec.attention(0).head_dim, 128);
}

TEST(Config, OldAndNewRopeSpellingsAgree) {
  const auto rope = [](const std::string& keys) {
    return config_with(keys).spec.ropes[0].frequencies;
  };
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

TEST(Config, YarnsGainIsMultipliedOrReplaced) {
  const auto gain = [](const std::string& keys) {
    return config_with(R"("rope_scaling": {"type": "yarn", "factor": 4)" + keys + "}")
        .spec.ropes[0]
        .scale;
  };
  EXPECT_FLOAT_EQ(gain(""), 1.1386294F);
  EXPECT_FLOAT_EQ(gain(R"(, "attn_factor": 0.8782488562869419)"), 1);
  EXPECT_FLOAT_EQ(gain(R"(, "attention_factor": 0.5, "attn_factor": 0.75)"), 0.5F);
}

TEST(Config, Windows) {
  const auto windows = [](const std::string& keys) {
    return test::windows_of(config_with(keys).spec);
  };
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
}

TEST(Config, OnlyAModelThatAsksForItIsGreedy) {
  const auto sampling = [](const std::string& keys, const std::string& generation) {
    const GenerationDefaults read = config_with(keys, generation).generation;
    return std::tuple(read.temperature, read.top_k, read.top_p);
  };
  const std::string plain = R"("eos_token_id": null)";
  EXPECT_EQ(sampling(plain, ""), std::tuple(0.8F, 40, 0.95F));
  EXPECT_EQ(sampling(plain, R"({"eos_token_id": 2})"), std::tuple(0.8F, 40, 0.95F));
  EXPECT_EQ(sampling(plain, R"({"top_k": 5})"), std::tuple(0.8F, 5, 0.95F));
  EXPECT_EQ(sampling(plain, R"({"temperature": 0.5})"), std::tuple(0.5F, 50, 1.F));
  EXPECT_EQ(sampling(plain, R"({"do_sample": false, "temperature": 0.5})"),
            std::tuple(0.F, 0, 1.F));
  EXPECT_EQ(sampling(R"("do_sample": false)", ""), std::tuple(0.F, 0, 1.F));
}

TEST(Config, RefusesByName) {
  for (const auto& [keys, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("model_type": "qwen4_exp")",
            R"("qwen4_exp" is not supported; use a model of one of llama)"},
           {R"("hidden_act": "gelu")", "gelu"},
           {R"("attention_bias": true)", "attention_bias"},
           {R"("quantization_config": {})", "quantization_config"},
           {R"("quantization_config": {"load_in_8bit": true})", "bitsandbytes"},
           {R"("rope_scaling": {"type": "longrope"})", "longrope"},
           {R"("rope_scaling": {"type": "linear"})", R"("factor" is missing)"},
           {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {R"("rope_scaling": {"factor": 4})", R"("rope_type" is missing)"},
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

TEST(Config, MutatedFilesGiveASoundSpecOrAreRefused) {
  const std::string quantisation =
      R"({"quantization": {"bits": 4, "mode": "affine", "a": false, "b": {"mode": "affine"}},)";
  const std::string generation = R"({"eos_token_id": [7, 9], "do_sample": true, "top_k": 20,
      "temperature": 0.5, "top_p": 0.75, "min_p": 0.1, "repetition_penalty": 1.25})";
  const test::TempDir dir;
  test::Mutator mutator;
  for (const auto& family : std::filesystem::directory_iterator(test::fixture("families"))) {
    const std::string whole = quantisation + read_file(family.path() / "config.json").substr(1);
    for (int round = 0; round < 100; ++round) {
      const std::string config = round % 5 > 0 ? mutator.json(whole) : whole;
      const std::string wishes = round % 5 > 0 ? generation : mutator.json(generation);
      dir.write("config.json", config);
      dir.write("generation_config.json", wishes);
      mutator.attempt(config + wishes, [&] {
        const ModelSpec spec = read_config(dir.path()).spec;
        EXPECT_TRUE(spec.context > 0 && spec.position_bytes() > 0) << config;
        for (int layer = 0; layer < spec.layer_count(); ++layer) {
          if (!std::holds_alternative<AttentionSpec>(spec.layers[layer].mixer)) continue;
          const AttentionSpec& attention = spec.attention(layer);
          const Rope& rope = spec.ropes.at(attention.rope);
          EXPECT_TRUE(attention.heads % attention.kv_heads == 0 && std::isfinite(rope.scale) &&
                      rope.dim() <= attention.head_dim && attention.kv_from < layer)
              << config;
          for (const float frequency : rope.frequencies) EXPECT_GE(frequency, 0) << config;
        }
      });
    }
  }
  EXPECT_GT(mutator.accepted(), 100);
  EXPECT_GT(mutator.refused(), 100);
}

}  // namespace
}  // namespace pd

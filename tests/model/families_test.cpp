// What published configs say and leave out, and how each family's tensors are found.

#include <nlohmann/json.hpp>

#include "model/feature_set.h"
#include "model/model.h"
#include "model/quantiser.h"
#include "model/row_view.h"
#include "model/spec_identity.h"
#include "support/specs.h"
#include "support/support.h"

namespace pd {
namespace {

ModelSpec spec_from(const std::string& json, int context = 0) {
  const test::TempDir dir;
  dir.write("config.json", json);
  Config config = read_config(dir.path());
  config.fit_context(context);
  return config.spec;
}

Json family_json(const std::string& name) {
  return read_json_object(test::fixture("families/" + name) / "config.json");
}

std::shared_ptr<const Model> random_family(const std::string& name) {
  return load_model({}, read_config(test::fixture("families/" + name)), {.random = true});
}

TEST(Families, Gemma3LeavesItsDefaultsOut) {
  const ModelSpec spec = spec_from(R"({"model_type": "gemma3", "text_config": {
      "hidden_size": 2560, "intermediate_size": 10240, "model_type": "gemma3_text",
      "num_hidden_layers": 34, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
      "sliding_window": 1024}})");
  EXPECT_EQ(spec.vocab, 262208);
  EXPECT_TRUE(spec.tied_embeddings);
  EXPECT_EQ(spec.attention(4).window, 1024);
  EXPECT_EQ(spec.attention(5).window, 0);
  EXPECT_EQ(spec.attention(0).q_dim(), 2048);
  EXPECT_EQ(spec.ropes[spec.attention(4).rope], Rope::plain(256, 1e4));
  EXPECT_FLOAT_EQ(spec.ropes[spec.attention(5).rope].frequencies[64], 1e-3F / 8);
}

TEST(Families, Gemma4sTwoSpellingsAgree) {
  Json older = family_json("gemma4_edge");
  older.erase("per_layer_config");
  older["global_head_dim"] = 80;
  const ModelSpec spec = spec_from(older.dump());
  EXPECT_EQ(spec_identity(spec), spec_identity(spec_from(family_json("gemma4_edge").dump())));
  EXPECT_THAT(spec.kv_widths(), testing::ElementsAre(40, 80, 40, 0, 0, 0));
  EXPECT_EQ(spec.attention(3).kv_from, 2);
  EXPECT_EQ(spec.attention(5).kv_from, 1);
  EXPECT_EQ(spec.last_kv_layer(), 2);
  EXPECT_EQ(spec.position_bytes(), 4 * 160);
}

TEST(Families, LongropeGoesByTheContextThatIsServed) {
  const auto second = [](int context) {
    return spec_from(family_json("phi3").dump(), context).ropes[0].frequencies[1] /
           Rope::plain(18, 1e4).frequencies[1];
  };
  EXPECT_FLOAT_EQ(second(64), 1 / 1.125F);
  EXPECT_FLOAT_EQ(second(65), 0.5F);
  EXPECT_FLOAT_EQ(second(0), 0.5F);
}

TEST(Families, SmolLm3HasNoRopeWhereItsListHasZero) {
  Json config = family_json("llama2");
  config.update({{"model_type", "smollm3"}, {"num_hidden_layers", 4}});
  const auto without = [&] {
    const ModelSpec spec = spec_from(config.dump());
    std::vector<int> layers;
    for (int layer = 0; layer < 4; ++layer) {
      if (spec.ropes[spec.attention(layer).rope].dim() == 0) layers.push_back(layer);
    }
    return layers;
  };
  EXPECT_THAT(without(), testing::ElementsAre(3));
  config["no_rope_layers"] = {0, 1, 0, 1};
  EXPECT_THAT(without(), testing::ElementsAre(0, 2));
}

TEST(Families, RefuseByNameWhatWouldChangeTheArithmetic) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"gemma3", R"({"model_type": "qwen4_exp"})", "\"qwen4_exp\" is not supported"},
      {"gemma3", R"({"text_config": {"model_type": "gemma2"}})", "\"gemma2\" is not supported"},
      {"gemma3", R"({"text_config": {"attn_logit_softcapping": 50}})", "attn_logit_softcapping"},
      {"gemma3", R"({"text_config": {"use_bidirectional_attention": true}})", "not causal"},
      {"gemma4_edge", R"({"use_bidirectional_attention": "all"})", "not causal"},
      {"gemma4_edge", R"({"per_layer_config": {"1": {"skip": ["mlp"]}}})", "\"skip\" in per_layer"},
      {"gemma4_edge", R"({"num_kv_shared_layers": 5})", "num_kv_shared_layers"},
      {"gemma4_edge", R"({"vocab_size_per_layer_input": 9})", "vocab_size_per_layer_input"},
      {"gpt_oss", R"({"swiglu_limit": 6})", "swiglu_limit"},
      {"granitemoe", R"({"shared_intermediate_size": 8})", "shared_intermediate_size"},
      {"granitemoe", R"({"num_experts_per_tok": 10})", "num_experts_per_tok"},
      {"llama2", R"({"num_experts": 8})", "num_local_experts"},
      {"llama2", R"({"residual_multiplier": 0.5})", "residual_multiplier"},
      {"ministral3", R"({"model_type": "mistral"})", "llama_4_scaling_beta"},
      {"phi3", R"({"rope_scaling": {"long_factor": [1]}})", "long_factor"},
      {"qwen3_moe", R"({"layer_types": ["linear_attention", "a", "b"]})", "layer_types"}};
  for (const auto& [family, change, cause] : cases) {
    Json config = family_json(family);
    config.merge_patch(Json::parse(change));
    EXPECT_THAT(test::error_of([&] { spec_from(config.dump()); }), testing::HasSubstr(cause));
  }
}

TEST(Families, FusedAndStackedTensorsAreViews) {
  const auto phi = random_family("phi3");
  const AttentionWeights& attention = phi->layers[1].attention;
  EXPECT_EQ(attention.v.data, attention.q.row(attention.q.rows + attention.k.rows));
  EXPECT_TRUE(phi->converted.empty());

  const auto granite = random_family("granitemoe");
  const std::vector<MlpWeights>& experts = granite->layers[2].experts.each;
  EXPECT_EQ(experts[3].up.data, experts[0].gate.row(7 * 64));
  EXPECT_TRUE(granite->converted.empty());
}

TEST(Families, AViewOfQuantisedRowsMaySkip) {
  const auto model = random_family("granitemoe");
  const auto whole = make_quantiser(model->embedding, 8);
  const auto odd = make_row_view(*whole, 5, 2);
  std::vector<float> viewed(96);
  std::vector<float> expected(96);
  Matrix::of(*odd, 4, 96).read_row(3, viewed.data());
  Matrix::of(*whole, 271, 96).read_row(11, expected.data());
  EXPECT_EQ(viewed, expected);
}

TEST(Families, ATokenReadsOnlyItsExperts) {
  const auto model = random_family("granitemoe");
  const ModelSpec& spec = model->spec;
  constexpr std::size_t kExpert = std::size_t{3} * 64 * 96;
  EXPECT_EQ(spec.layer_parameters() - spec.active_parameters(), 3 * (9 - 4) * kExpert);
  EXPECT_EQ(model->bytes(), 4 * (spec.layer_parameters() + spec.embedding_parameters()));
  EXPECT_EQ(model->bytes_per_token(), 4 * (spec.active_parameters() + spec.embedding_parameters()));
}

}  // namespace
}  // namespace pd

// What files leave unsaid, or say in unusual ways. The arithmetic is compared with transformers and
// llama.cpp in tests/oracles/test_gguf_architectures.py.

#include <cmath>

#include "model/gguf/writer.h"
#include "model/model.h"
#include "support/specs.h"
#include "support/support.h"

namespace pd::test {
namespace {

class GgufArchitecture : public testing::Test {
 protected:
  void start(const std::string& name, std::uint32_t type = GgufWriter::kF32) {
    architecture = name;
    file = GgufWriter::model(name, type);
  }
  void set(const std::string& key, const std::string& value) {
    file.keys[architecture + "." + key] = value;
  }
  void add_to_layers(const std::string& name, const std::vector<std::uint64_t>& shape) {
    for (const std::string layer : {"blk.0.", "blk.1."}) file.add(layer + name + ".weight", shape);
  }
  void add_sandwich_and_qk_norms() {
    for (const char* name : {"post_attention_norm", "post_ffw_norm"}) add_to_layers(name, {32});
    for (const char* name : {"attn_q_norm", "attn_k_norm"}) add_to_layers(name, {16});
  }
  void merge_qkv(const std::string& layer, std::uint32_t type) {
    for (const char* name : {"q", "k", "v"}) file.tensors.erase(layer + "attn_" + name + ".weight");
    file.add(layer + "attn_qkv.weight", {64, 32}, type);
  }

  Config config() const { return read_config(dir.write("a.gguf", file.bytes())); }
  std::shared_ptr<const Model> load() const {
    const auto path = dir.write("a.gguf", file.bytes());
    return load_model(path, read_config(path));
  }
  void expect_refusal(const std::string& text) const {
    EXPECT_THAT(error_of([&] { load(); }), testing::HasSubstr(text));
  }
  std::vector<int> turned_numbers() const {
    const ModelSpec spec = config().spec;
    std::vector<int> numbers(spec.layers.size());
    for (int layer = 0; layer < spec.layer_count(); ++layer) {
      numbers[layer] = spec.ropes[spec.attention(layer).rope].dim();
    }
    return numbers;
  }
  static float stored_row(const Matrix& matrix, int row) {
    std::vector<float> weights(matrix.cols);
    matrix.read_row(row, weights.data());
    return weights.front();
  }

  TempDir dir;
  std::string architecture;
  GgufWriter file;
};

TEST_F(GgufArchitecture, KnowsTheWindowsThatFilesLeaveOut) {
  const auto windows = [&](const char* name) {
    start(name);
    set("block_count", u32(7));
    set("attention.sliding_window", u32(9));
    return windows_of(config().spec);
  };
  EXPECT_THAT(windows("gemma3"), testing::ElementsAre(9, 9, 9, 9, 9, 0, 9));
  EXPECT_THAT(windows("gpt-oss"), testing::ElementsAre(9, 0, 9, 0, 9, 0, 9));
  EXPECT_THAT(windows("phi3"), testing::Each(9));
}

TEST_F(GgufArchitecture, Gemma3KnowsItsLocalRopeAndThe27BsScale) {
  start("gemma3");
  set("attention.sliding_window", u32(9));
  set("rope.freq_base", f32(256));
  set("rope.scaling.factor", f32(8));
  set("attention.key_length", u32(64));
  set("block_count", u32(48));
  const ModelSpec spec = config().spec;
  EXPECT_EQ(spec.ropes[spec.attention(0).rope], Rope::plain(64, 10000));
  EXPECT_FLOAT_EQ(spec.ropes[spec.attention(5).rope].frequencies[8], 0.25 / 8);
  EXPECT_FLOAT_EQ(spec.attention(0).scale(), 0.125);
  set("block_count", u32(62));
  EXPECT_FLOAT_EQ(config().spec.attention(0).scale(), 0.25);
  set("block_count", u32(4));
  set("embedding_length", u32(5376));
  set("attention.head_count", u32(32));
  EXPECT_FLOAT_EQ(config().spec.attention(0).scale(), 1 / std::sqrt(168.0F));
}

TEST_F(GgufArchitecture, KnowsTheLayersWithoutRope) {
  start("smollm3");
  set("block_count", u32(5));
  EXPECT_THAT(turned_numbers(), testing::ElementsAre(16, 16, 16, 0, 16));
  set("block_count", u32(2));
  set("attention.rope_pattern", list({flag(false), flag(true)}));
  EXPECT_THAT(turned_numbers(), testing::ElementsAre(0, 16));
  for (const std::string name : {"granite", "llama"}) {
    start(name);
    set("rope.scaling.finetuned", flag(false));
    EXPECT_THAT(turned_numbers(), testing::Each(name == "granite" ? 0 : 16));
  }
}

TEST_F(GgufArchitecture, GptOssDoesNotTruncateYarnUnlessItSaysSo) {
  start("gpt-oss");
  set("rope.scaling.type", text("yarn"));
  set("rope.scaling.factor", f32(8));
  const Rope unsaid = config().spec.ropes[0];
  set("rope.scaling.yarn_truncate", flag(false));
  EXPECT_EQ(config().spec.ropes[0], unsaid);
  set("rope.scaling.yarn_truncate", flag(true));
  EXPECT_NE(config().spec.ropes[0], unsaid);
}

TEST_F(GgufArchitecture, LongropeNeedsBothTensorsAndGoesByTheContext) {
  start("phi3");
  set("rope.dimension_count", u32(8));
  set("rope.scaling.original_context_length", u32(16));
  file.add("rope_factors_long.weight", {4});
  expect_refusal("lacks the tensor rope_factors_short.weight");
  file.tensors["rope_factors_short.weight"] = {
      {4}, GgufWriter::kF32, raw(std::array{1.0F, 4.0F, 1.0F, 1.0F})};
  for (const int context : {16, 17}) {
    Config fitted = config();
    fitted.fit_context(context);
    EXPECT_FLOAT_EQ(fitted.spec.ropes[0].frequencies[1], context == 16 ? 0.025 : 0.05);
  }
  start("llama");
  file.add("rope_factors_long.weight", {8});
  expect_refusal("\"rope_factors_long.weight\" is not supported");
}

TEST_F(GgufArchitecture, MusesNormsBecomeAScaleOnScores) {
  start("muse-glimmer");
  add_sandwich_and_qk_norms();
  add_to_layers("attn_gate", {32, 32});
  expect_refusal("blk.0.attn_q_norm.weight that is not one positive number");
  for (auto& [name, tensor] : file.tensors) {
    if (!name.ends_with("q_norm.weight") && !name.ends_with("k_norm.weight")) continue;
    tensor.data.clear();
    for (int i = 0; i < 16; ++i) tensor.data += raw(name.ends_with("q_norm.weight") ? 3.0F : 1.0F);
  }
  const auto model = load();
  EXPECT_FLOAT_EQ(model->spec.attention(1).scale(), 0.75);
  EXPECT_THAT(model->layers[1].attention.q_norm, testing::Each(1));
}

TEST_F(GgufArchitecture, PutsOnlyTheQueriesAndKeysOfAMergedTensorInOrder) {
  for (const std::uint32_t type : {GgufWriter::kF32, GgufWriter::kQ8}) {
    start("smollm3", type);
    merge_qkv("blk.1.", type);
    const auto model = load();
    const AttentionWeights& weights = model->layers[1].attention;
    EXPECT_EQ(stored_row(weights.q, 17), 18);
    EXPECT_EQ(stored_row(weights.k, 1), 34);
    EXPECT_EQ(stored_row(weights.v, 1), 49);
  }
}

TEST_F(GgufArchitecture, ALayerThatSharesKvMayStillHaveItsOwnWeights) {
  start("gemma4");
  add_sandwich_and_qk_norms();
  set("attention.shared_kv_layers", u32(1));
  EXPECT_EQ(load()->spec.attention(1).kv_from, 0);
  merge_qkv("blk.1.", GgufWriter::kQ8);
  EXPECT_EQ(load()->layers[1].attention.q.rows, 32);
  set("attention.sliding_window", u32(9));
  set("attention.sliding_window_pattern", list({flag(true), flag(false)}));
  expect_refusal("each follows a layer of its own kind");
}

TEST_F(GgufArchitecture, ReadsExpertsThatAreStoredOneByOne) {
  start("llama");
  set("expert_count", u32(2));
  set("expert_used_count", u32(1));
  file.add("blk.1.ffn_gate_inp.weight", {2, 32});
  for (const std::string name : {"blk.1.ffn_gate", "blk.1.ffn_up", "blk.1.ffn_down"}) {
    file.tensors.erase(name + ".weight");
    file.add(name + ".0.weight", {32, 32});
    file.add(name + ".1.weight", {32, 32}, GgufWriter::kQ8);
  }
  EXPECT_EQ(load()->layers[1].experts.each[1].down.type_name(), "q8_0");
  set("feed_forward_length", list({u32(64), u32(32)}));
  expect_refusal("differs between layers of experts");
  set("expert_used_count", u32(3));
  expect_refusal("a number from 1 to 2");
}

TEST_F(GgufArchitecture, AHybridsTensorsTellWhatEachLayerIs) {
  start("lfm2");
  set("shortconv.l_cache", u32(3));
  set("attention.head_count_kv", list({u32(0), u32(1)}));
  file.tensors.erase("blk.0.attn_output.weight");
  EXPECT_EQ(config().spec.state_size(0), 2 * 32);
  EXPECT_THAT(config().spec.kv_widths(), testing::ElementsAre(0, 16));
  set("attention.head_count_kv", list({u32(1), u32(0)}));
  expect_refusal("head_count_kv");
  file.tensors.erase("blk.1.attn_output.weight");
  expect_refusal("without any attention");
}

TEST_F(GgufArchitecture, DeepSeeksOwnRoutersAreRefused) {
  start("deepseek2");
  for (const char* key :
       {"attention.kv_lora_rank", "attention.value_length", "rope.dimension_count", "expert_count",
        "expert_used_count", "expert_feed_forward_length"}) {
    set(key, u32(8));
  }
  add_to_layers("ffn_gate_inp", {8, 32});
  expect_refusal("a router other than a sigmoid");
  file.add("blk.0.exp_probs_b.bias", {8});
  set("expert_group_count", u32(2));
  expect_refusal("groups of experts");
}

TEST_F(GgufArchitecture, RefusesByNameWhatWouldChangeTheArithmetic) {
  const std::vector<std::array<std::string, 2>> cases = {
      {"gemma3", "attn_logit_softcapping"},
      {"gemma3", "attention.shared_kv_layers"},
      {"qwen3moe", "expert_shared_feed_forward_length"},
      {"qwen3moe", "expert_weights_scale"},
      {"qwen3moe", "expert_gating_func"},
      {"qwen3", "expert_count"},
      {"gpt-oss", "rope.freq_base_swa"},
      {"mistral3", "logit_scale"}};
  for (const auto& [name, key] : cases) {
    start(name);
    set(key, u32(2));
    expect_refusal(key + "\" is not supported");
  }
  for (const std::string name : {"qwen4exp", "inkling2_loop", "deepseek4", "gemma2", "gemma3n"}) {
    start(name);
    expect_refusal("the architecture \"" + name + "\" is not supported");
  }
}

}  // namespace
}  // namespace pd::test

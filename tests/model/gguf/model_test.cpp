#include "model/model.h"

#include <cmath>

#include "model/gguf/gguf.h"
#include "model/gguf/writer.h"
#include "support/specs.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;

const std::vector<float> kInOrder = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
const std::vector<float> kHalves = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};

// Which of the file's rows each of the matrix's last 16 is, counted within their head.
std::vector<float> stored_rows(const Matrix& matrix) {
  std::vector<float> rows;
  std::vector<float> weights(matrix.cols);
  const int first = matrix.rows - 16;
  matrix.release({first + 3, first + 5});
  for (int row = first; row < matrix.rows; ++row) {
    matrix.read_row(row, weights.data());
    rows.push_back(weights.back() - static_cast<float>(first));
  }
  return rows;
}

class GgufModel : public testing::Test {
 protected:
  std::filesystem::path path() const { return dir.write("no extension", file.bytes()); }
  Config config() const { return read_config(path()); }
  std::shared_ptr<const Model> load(const WeightOptions& options = {}) const {
    const auto written = path();
    return load_model(written, read_config(written), options);
  }
  std::string refusal() const {
    return error_of([&] { load(); });
  }

  void add_biases() {
    for (const std::string layer : {"blk.0.", "blk.1."}) {
      file.add(layer + "attn_q.bias", {32});
      file.add(layer + "attn_k.bias", {16});
      file.add(layer + "attn_v.bias", {16});
    }
  }

  TempDir dir;
  GgufWriter file = GgufWriter::model();
};

TEST_F(GgufModel, PutsOnlyLlamasQueriesAndKeysBackInOrder) {
  for (const std::string architecture : {"llama", "qwen2"}) {
    for (const std::uint32_t type : {GgufWriter::kF32, GgufWriter::kQ8}) {
      file = GgufWriter::model(architecture, type);
      add_biases();
      const auto model = load();
      const AttentionWeights& layer = model->layers[1].attention;
      const std::vector<float>& order = architecture == "llama" ? kHalves : kInOrder;
      EXPECT_EQ(stored_rows(layer.q), order);
      EXPECT_EQ(stored_rows(layer.k), order);
      EXPECT_EQ(stored_rows(layer.v), kInOrder);
      EXPECT_EQ(layer.q_bias[16 + 1], 16 + order[1] + 1);
      EXPECT_EQ(layer.k_bias[8], order[8] + 1);
      EXPECT_EQ(layer.v_bias[8], 9);
      EXPECT_EQ(model->type_name(), type == GgufWriter::kQ8 ? "q8_0" : "f32");
    }
  }
}

TEST_F(GgufModel, ThreadsShareALargeMatrixsReordering) {
  constexpr int kRows = 1200;  // 4.6 MiB, cut in the middle of heads
  file.add("blk.0.attn_q.weight", {kRows, 1000});
  const ModelSpec spec = config().spec;
  const auto source = gguf::open_tensors(path(), spec, 3);
  const Matrix q = source->get("blk.0.attn_q.weight", {kRows, 1000});
  std::vector<float> weights(q.cols);
  for (int row = 0; row < kRows; ++row) {
    q.read_row(row, weights.data());
    ASSERT_THAT(weights, testing::Each(row - row % 16 + kHalves[row % 16])) << row;
  }
}

TEST_F(GgufModel, ConvertsWeightsIfAsked) {
  file = GgufWriter::model("llama", GgufWriter::kQ8);
  const auto model = load({.type = DType::kF16});
  EXPECT_EQ(model->type_name(), "f16");
  EXPECT_EQ(stored_rows(model->layers[0].attention.q), kHalves);
}

TEST_F(GgufModel, TiesTheHeadUnlessThereIsOne) {
  EXPECT_TRUE(config().spec.tied_embeddings);
  file.add("output.weight", {9, 32}, GgufWriter::kQ8);
  EXPECT_EQ(load()->head.type_name(), "q8_0");
}

TEST_F(GgufModel, ReadsWindows) {
  EXPECT_THAT(windows_of(config().spec), ElementsAre(0, 0));
  file.keys["llama.attention.sliding_window"] = u32(7);
  EXPECT_THAT(windows_of(config().spec), ElementsAre(7, 7));
  file.keys["llama.attention.sliding_window_pattern"] = u32(2);
  EXPECT_THAT(windows_of(config().spec), ElementsAre(7, 0));
  file.keys["llama.attention.sliding_window_pattern"] = list({flag(false), flag(true)});
  EXPECT_THAT(windows_of(config().spec), ElementsAre(0, 7));
}

TEST_F(GgufModel, ReadsRope) {
  const auto frequency = [&] { return config().spec.ropes[0].frequencies[2]; };
  EXPECT_FLOAT_EQ(frequency(), 0.1);
  file.keys["llama.rope.freq_base"] = f32(256);
  file.keys["llama.rope.scale_linear"] = f32(2);
  EXPECT_FLOAT_EQ(frequency(), 0.25 / 2);
  file.keys["llama.rope.scaling.factor"] = f32(4);
  EXPECT_FLOAT_EQ(frequency(), 0.25 / 4);
  file.keys["llama.rope.scaling.type"] = text("none");
  file.add("rope_freqs.weight", {8});
  EXPECT_FLOAT_EQ(frequency(), 0.25 / 3);
  file.keys["llama.rope.scaling.type"] = text("yarn");
  EXPECT_THAT(config().spec.ropes[0].scale, FloatEq(1 + 0.1F * std::log(4.0F)));
  EXPECT_EQ(config().spec.context, 256);
  for (const std::string key :
       {"llama.rope.scaling.attn_factor", "llama.rope.scaling.yarn_attn_factor"}) {
    file.keys[key] = f32(0.87824886F);
    EXPECT_THAT(config().spec.ropes[0].scale, FloatEq(1)) << key;
    file.keys.erase(key);
  }
  file.keys["llama.rope.scaling.yarn_attn_factor"] = f32(1.1386294F);  // the usual gain itself
  EXPECT_THAT(config().spec.ropes[0].scale, FloatEq(1.1386294F));
}

TEST_F(GgufModel, KnowsThatItsFileWasTruncated) {
  const auto written = path();
  const auto model = load_model(written, read_config(written));
  model->check_files();
  std::filesystem::resize_file(written, 0);
  EXPECT_NE(stored_rows(model->layers[1].attention.v), kInOrder);
  EXPECT_THAT(error_of([&] { model->check_files(); }), HasSubstr("no extension was changed"));
}

TEST_F(GgufModel, ReadsEndingsAndSampling) {
  EXPECT_EQ(config().generation.temperature, 0.8F);
  EXPECT_EQ(config().generation.top_k, 40);
  EXPECT_EQ(config().generation.top_p, 0.95F);
  file.keys["tokenizer.ggml.tokens"] = texts({"</s>", "<|eot_id|>", "<|pad|>", "x", "y"});
  file.keys["tokenizer.ggml.token_type"] = list({u32(1), u32(3), u32(3), u32(3), u32(3)});
  file.keys["tokenizer.ggml.eos_token_id"] = u32(3);
  file.keys["tokenizer.ggml.eot_token_id"] = u32(4);
  file.keys["tokenizer.ggml.eom_token_id"] = u32(0xFFFFFFFF);
  file.keys["general.sampling.temp"] = f32(0.5);
  file.keys["general.sampling.top_k"] = u32(20);
  file.keys["general.sampling.top_p"] = f32(0.75);
  file.keys["general.sampling.min_p"] = f32(0.125);
  file.keys["general.sampling.penalty_repeat"] = f32(1.25);
  EXPECT_THAT(config().generation, testing::FieldsAre(ElementsAre(1, 3, 4), 0.5, 20, 0.75, 0.125,
                                                      1.25, testing::IsEmpty()));
}

TEST_F(GgufModel, RefusesKeysByName) {
  file.keys["llama.expert_count"] = u32(0);
  file.keys["llama.rope.scaling.finetuned"] = flag(true);
  file.keys["other.expert_count"] = u32(8);
  file.keys["llama.mm.tokens_per_image"] = u32(256);
  file.keys["llama.vision.block_count"] = u32(27);
  EXPECT_NO_THROW(load());
  const GgufWriter sound = file;
  const std::vector<std::array<std::string, 3>> cases = {
      {"general.architecture", text("qwen4exp"), "the architecture \"qwen4exp\" is not supported"},
      {"llama.expert_count", u32(8), "\"llama.expert_used_count\" is missing"},
      {"llama.expert_shared_count", u32(1), "the key \"llama.expert_shared_count\" is not"},
      {"llama.final_logit_softcapping", f32(30), "llama.final_logit_softcapping"},
      {"llama.attention.scale", f32(0.1F), "llama.attention.scale"},
      {"llama.attention.causal", flag(false), "not causal"},
      {"llama.attention.value_length", u32(8), "value_length other than the head size"},
      {"llama.rope.dimension_count", u32(8), "dimension_count other than the head size"},
      {"llama.rope.scaling.type", text("longrope"), "\"longrope\" is not supported"},
      {"llama.rope.freq_base", f32(NAN), "must be a number"},
      {"llama.attention.head_count_kv", u32(3), "a divisor"},
      {"llama.attention.key_length", u32(15), "an even number"},
      {"llama.feed_forward_length", list({u32(32)}), "for each layer"},
      {"llama.attention.head_count_kv", list({u32(1), u32(0)}), "for each layer"},
      {"llama.feed_forward_length", u32(64), "shape [32, 32], but the metadata implies [64, 32]"},
      {"llama.block_count", u32(1), "the tensor \"blk.1.attn_k.weight\" is not supported"},
      {"llama.block_count", u32(3), "lacks the tensor blk.2.attn_norm.weight"}};
  for (const auto& [key, value, message] : cases) {
    file = sound;
    file.keys[key] = value;
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
}

TEST_F(GgufModel, RefusesTensorsByName) {
  file.tensors["blk.1.ffn_up.weight"].type = 15;
  EXPECT_THAT(refusal(), AllOf(HasSubstr("Q8_K, of blk.1.ffn_up.weight"), HasSubstr("Q6_K")));
  file.tensors["blk.1.ffn_up.weight"].type = 99;
  EXPECT_THAT(refusal(), HasSubstr("the type number 99"));
  file = GgufWriter::model();
  file.add("blk.0.attn_output.bias", {32});
  EXPECT_THAT(refusal(), HasSubstr("\"blk.0.attn_output.bias\" is not supported"));
  file.tensors.erase("token_embd.weight");
  EXPECT_THAT(refusal(), HasSubstr("has no token_embd.weight"));
  file.tensors.clear();
  EXPECT_THAT(refusal(), HasSubstr("serves only `tokenize`"));
}

}  // namespace
}  // namespace pd::test

#include "model/model.h"

#include <fmt/format.h>

#include <fstream>

#include "safetensors_writer.h"
#include "support/mutator.h"
#include "support/specs.h"
#include "support/support.h"

namespace pd {
namespace {

using test::counting;
using testing::HasSubstr;
using Tensors = test::StoredTensors;

std::string safetensors(const Tensors& tensors) { return test::SafetensorsFile(tensors).bytes(); }

class ModelFiles : public testing::Test {
 protected:
  ModelFiles() {
    for (const char* name : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                             "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
      tensors[fmt::format("model.layers.0.{}.weight", name)] = counting("2,2", 4);
    }
    for (const char* name :
         {"layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"}) {
      tensors[fmt::format("model.{}.weight", name)] = counting("2", 2, DType::kF32);
    }
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"] = counting("3,2", 6);
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = counting("1", 1);
    config.spec = test::plain_spec({.vocab = 3,
                                    .hidden = 2,
                                    .intermediate = 2,
                                    .layers = 1,
                                    .heads = 1,
                                    .kv_heads = 1,
                                    .head_dim = 2});
  }

  std::shared_ptr<const Model> load(const std::string& bytes, const WeightOptions& options = {}) {
    dir.write("model.safetensors", bytes);
    return load_model(dir.path(), config, options);
  }
  std::string error(const std::string& bytes) {
    return test::error_of([&] { load(bytes); });
  }
  static std::array<float, 2> row(const Matrix& matrix, int index) {
    std::array<float, 2> values{};
    matrix.read_row(index, values.data());
    return values;
  }

  test::TempDir dir;
  Config config;
  Tensors tensors;
};

TEST_F(ModelFiles, ReadsInPlaceOrConverts) {
  const auto mapped = load(safetensors(tensors));
  EXPECT_EQ(row(mapped->head, 2), (std::array{4.0F, 5.0F}));
  EXPECT_EQ(mapped->type(), DType::kF16);
  EXPECT_TRUE(mapped->converted.empty());
  const auto converted = load(safetensors(tensors), {.type = DType::kBF16});
  EXPECT_EQ(row(converted->layers[0].mlp.down, 1), (std::array{2.0F, 3.0F}));
  EXPECT_EQ(converted->type(), DType::kBF16);
}

TEST_F(ModelFiles, KnowsWhichShardWasOverwritten) {
  const auto head = tensors.extract("lm_head.weight");
  dir.write("a.safetensors", safetensors(tensors));
  const auto second = dir.write("b.safetensors", safetensors({{head.key(), head.mapped()}}));
  dir.write("model.safetensors.index.json",
            R"({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}})");
  const auto model = load_model(dir.path(), config);
  dir.write("a.safetensors", "Replacing a file does no harm.");
  model->check_files();
  std::ofstream(second).close();
  EXPECT_EQ(row(model->head, 2), (std::array{0.0F, 0.0F}));
  EXPECT_THAT(test::error_of([&] { model->check_files(); }),
              HasSubstr("b.safetensors was changed"));
}

TEST_F(ModelFiles, TiedEmbeddingsNeedEitherMatrix) {
  for (const char* missing : {"lm_head.weight", "model.embed_tokens.weight"}) {
    Tensors rest = tensors;
    rest.erase(missing);
    config.spec.tied_embeddings = false;
    EXPECT_THAT(error(safetensors(rest)), HasSubstr(std::string("lacks the tensor ") + missing));
    config.spec.tied_embeddings = true;
    const auto model = load(safetensors(rest));
    EXPECT_EQ(model->head.data, model->embedding.data);
  }
}

TEST_F(ModelFiles, RefusesWeightsThatALayerHasNoPlaceFor) {
  for (const char* name : {"model.layers.1.mlp.up_proj.weight", "vision.layers.0.fc.weight",
                           "model.layers.0.self_attn.k_norm.weight"}) {
    tensors[name] = counting("2", 2);
  }
  EXPECT_NO_THROW(load(safetensors(tensors)));
  tensors["model.layers.0.self_attn.q_norm.weight"] = counting("2", 2);
  EXPECT_THAT(error(safetensors(tensors)),
              HasSubstr(R"(q_norm.weight", for which its config.json has no place)"));
}

TEST_F(ModelFiles, ReadsShards) {
  const auto reload = [&] { return load_model(dir.path(), config); };
  EXPECT_THAT(test::error_of(reload), HasSubstr("no model.safetensors"));
  dir.write("model.safetensors.index.json",
            R"({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})");
  Tensors head;
  head.insert(tensors.extract("lm_head.weight"));
  dir.write("a.safetensors", safetensors(tensors));
  EXPECT_THAT(test::error_of(reload), HasSubstr("b.safetensors"));
  dir.write("b.safetensors", safetensors(head));
  EXPECT_EQ(row(reload()->head, 1), (std::array{2.0F, 3.0F}));
  dir.write("model.safetensors.index.json", R"({"weight_map": {"x": "../a.safetensors"}})");
  EXPECT_THAT(test::error_of(reload), HasSubstr("not a file in its folder"));
}

TEST_F(ModelFiles, NamesWhatIsWrong) {
  std::string whole = safetensors(tensors);
  for (const std::size_t size :
       {std::size_t{0}, std::size_t{5}, std::size_t{40}, whole.size() - 1}) {
    EXPECT_THAT(error(whole.substr(0, size)), HasSubstr("truncated"));
  }
  EXPECT_THAT(error("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
              HasSubstr("git lfs pull"));
  EXPECT_THAT(error("<!DOCTYPE html><html>"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(error(whole.replace(whole.find("F16"), 3, "I16")), HasSubstr("I16"));
  tensors["lm_head.weight"] = counting("2,3", 6);
  EXPECT_THAT(error(safetensors(tensors)),
              HasSubstr("shape [2, 3], but config.json implies [3, 2]"));
  tensors["lm_head.weight"] = counting("3,2", 5);
  EXPECT_THAT(error(safetensors(tensors)), HasSubstr("has 10 bytes"));
}

TEST_F(ModelFiles, TooLittleMemoryIsRefusedBeforeAnyIsTaken) {
  config.spec = test::plain_spec({3, 1 << 20, 1 << 20, 1000, 1, 1, 2});
  EXPECT_THAT(test::error_of([&] { load_model(dir.path(), config, {.random = true}); }),
              HasSubstr("GiB of memory"));
}

TEST_F(ModelFiles, MutatedFilesLoadOrAreRefused) {
  test::Mutator mutator;
  for (int round = 0; round < 500; ++round) {
    test::SafetensorsFile file(tensors);
    file.header = mutator.json(file.header);
    // Converting reads every weight.
    mutator.attempt(file.header, [&] { load(file.bytes(), {.type = DType::kF32}); });
  }
  EXPECT_GT(mutator.accepted(), 0);
  EXPECT_GT(mutator.refused(), 250);
}

TEST_F(ModelFiles, MutatedIndexesLoadOrAreRefused) {
  dir.write("a", safetensors(tensors));
  test::Mutator mutator;
  for (int round = 0; round < 300; ++round) {
    const std::string index =
        mutator.json(R"({"metadata": {"total_size": 8}, "weight_map": {"x": "a", "y": "a"}})");
    dir.write("model.safetensors.index.json", index);
    mutator.attempt(index, [&] { load_model(dir.path(), config); });
  }
  EXPECT_GT(mutator.accepted(), 10);
  EXPECT_GT(mutator.refused(), 100);
}

}  // namespace
}  // namespace pd

#include "model/model.h"

#include <fmt/format.h>

#include <map>
#include <random>

#include "base/error.h"
#include "support/support.h"

namespace pd {
namespace {

using testing::HasSubstr;

struct Stored {
  std::string shape;
  int count = 0;
  DType type = DType::kF16;
};
using Tensors = std::map<std::string, Stored>;

// Each tensor holds 0, 1, 2 and so on, and starts at an odd address.
std::string safetensors(const Tensors& tensors) {
  std::string header = R"({"__metadata__":null)";
  std::string data;
  for (const auto& [name, stored] : tensors) {
    const std::size_t begin = data.size();
    data.resize(begin + stored.count * size_of(stored.type));
    for (int i = 0; i < stored.count; ++i) {
      const auto value = static_cast<float>(i);
      convert(&value, DType::kF32, &data[begin + i * size_of(stored.type)], stored.type, 1);
    }
    header +=
        fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name,
                    stored.type == DType::kF16 ? "F16" : "F32", stored.shape, begin, data.size());
  }
  header += header.size() % 2 == 0 ? "}" : "} ";
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
}

class ModelFiles : public testing::Test {
 protected:
  ModelFiles() {
    for (const char* name : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                             "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
      tensors[fmt::format("model.layers.0.{}.weight", name)] = {"2,2", 4};
    }
    for (const char* name :
         {"layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"}) {
      tensors[fmt::format("model.{}.weight", name)] = {"2", 2, DType::kF32};
    }
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"] = {"3,2", 6};
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = {"1", 1};
    config.spec = {.vocab = 3,
                   .hidden = 2,
                   .intermediate = 2,
                   .layers = 1,
                   .heads = 1,
                   .kv_heads = 1,
                   .head_dim = 2};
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
  EXPECT_EQ(row(converted->layers[0].down, 1), (std::array{2.0F, 3.0F}));
  EXPECT_EQ(converted->type(), DType::kBF16);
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
  tensors["lm_head.weight"] = {"2,3", 6};
  EXPECT_THAT(error(safetensors(tensors)),
              HasSubstr("shape [2, 3], but config.json implies [3, 2]"));
  tensors["lm_head.weight"] = {"3,2", 5};
  EXPECT_THAT(error(safetensors(tensors)), HasSubstr("has 10 bytes"));
}

TEST_F(ModelFiles, TooLittleMemoryIsRefusedBeforeAnyIsTaken) {
  config.spec.hidden = config.spec.intermediate = 1 << 20;
  config.spec.layers = 1000;
  EXPECT_THAT(test::error_of([&] { load_model(dir.path(), config, {.random = true}); }),
              HasSubstr("GiB of memory"));
}

TEST_F(ModelFiles, MutatedFilesLoadOrAreRefused) {
  const std::string whole = safetensors(tensors);
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 500; ++round) {
    std::string bytes = whole;
    bytes[random() % bytes.size()] = "0123456789-[]{},:\"e\xff"[random() % 20];
    try {
      load(bytes, {.type = DType::kF32});  // converting reads every weight
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 250);
}

}  // namespace
}  // namespace pd

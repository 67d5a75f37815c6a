// Quantised safetensors folders. tests/oracles/test_encodings.py holds their values to their
// libraries.

#include <cmath>
#include <nlohmann/json.hpp>

#include "model/encodings/settings.h"
#include "model/safetensors.h"
#include "safetensors_writer.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

encodings::Settings settings_of(const std::string& keys) {
  return encodings::read_settings(parse_json(R"({"quantization_config": {)" + keys + "}}", "test"),
                                  "config.json");
}

TEST(QuantisationSettings, RefuseByName) {
  const std::string gptq = R"("quant_method": "gptq", )";
  const std::string compressed = R"("quant_method": "compressed-tensors", )";
  for (const auto& [keys, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("quant_method": "hqq")", "hqq"},
           {R"("quant_method": 3)", "quant_method 3"},
           {R"("bits": 4, "lm_head": {"mode": "nf4"})", "nf4"},
           {gptq + R"("desc_act": true, "group_size": 128)", "act-order"},
           {gptq + R"("checkpoint_format": "marlin")", "marlin"},
           {gptq + R"("group_size": 96)", "group_size 96"},
           {gptq + R"("bits": 5)", "bits 5"},
           {R"("quant_method": "awq", "version": "GEMV")", "gemv"},
           {R"("quant_method": "fp8", "weight_block_size": [100, 128])", "weight_block_size"},
           {R"("quant_algo": "INT4_AWQ")", "int4_awq"},
           {compressed + R"("format": "marlin-24")", "marlin-24"},
           {compressed + R"("transform_config": {"config_groups": {}})", "transform_config"},
           {compressed + R"("sparsity_config": {"format": "sparse-bitmask"})", "sparse-bitmask"},
           {compressed + R"("config_groups": {"a": {"weights": {"actorder": "group"}}})",
            "act-order"}}) {
    const std::string text = keys;
    EXPECT_THAT(error_of([&] { settings_of(text); }), HasSubstr(cause));
  }
}

TEST(QuantisationSettings, TellTheTwoGptqFormatsApart) {
  EXPECT_TRUE(settings_of(R"("quant_method": "gptq", "desc_act": true, "group_size": -1)")
                  .gptq_zeros_less_one);
  EXPECT_FALSE(
      settings_of(R"("quant_method": "gptq", "checkpoint_format": "gptq_v2")").gptq_zeros_less_one);
}

// The weight is x.weight, of 8 rows by 64. Each encoding here repeats one byte of codes.
class EncodedWeight : public testing::Test {
 protected:
  static StoredTensor filled(int rows, int cols, const std::string& dtype, int byte) {
    const std::size_t size = dtype == "I32" ? 4 : 1;
    return {fmt::format("{},{}", rows, cols),
            std::string(size * rows * cols, static_cast<char>(byte)), dtype};
  }
  static StoredTensor scalar(float value) {
    return {"", std::string(reinterpret_cast<const char*>(&value), sizeof(value)), "F32"};
  }

  // The first two weights of the last row, and its last.
  std::vector<float> read(const std::string& file) const {
    dir.write("model.safetensors", file);
    const auto source = open_safetensors(dir.path());
    const Matrix matrix = source->get("x.weight", {8, 64});
    EXPECT_TRUE(source->has("x.weight"));
    EXPECT_TRUE(!matrix.quantised || matrix.quantised->scheme().supported());
    matrix.release({0, 8});
    std::vector<float> weights(64);
    for (int row = 0; row < 8; ++row) matrix.read_row(row, weights.data());
    return {weights[0], weights[1], weights[63]};
  }
  std::vector<float> read(const StoredTensors& tensors) const {
    return read(SafetensorsFile(tensors).bytes());
  }

  std::string error(StoredTensors tensors, const std::string& name,
                    const StoredTensor& other) const {
    tensors[name] = other;
    return error_of([&] { read(tensors); });
  }

  const StoredTensors gptq = {{"x.qweight", filled(8, 8, "I32", 0x3A)},
                              {"x.qzeros", filled(2, 1, "I32", 0x44)},
                              {"x.scales", counting("2,8", 16)}};
  const StoredTensors awq = {{"x.qweight", filled(64, 1, "I32", 0x3A)},
                             {"x.qzeros", filled(2, 1, "I32", 0x44)},
                             {"x.scales", counting("2,8", 16)}};
  const StoredTensors packed = {{"x.weight_packed", filled(8, 8, "I32", 0x3A)},
                                {"x.weight_zero_point", filled(1, 2, "I32", 0x44)},
                                {"x.weight_scale", counting("8,2", 16)}};
  const StoredTensors fp8 = {{"x.weight", filled(8, 64, "F8_E4M3", 0xC4)},
                             {"x.weight_scale_inv", counting("2,2", 4, DType::kF32)}};
  const StoredTensors nvfp4 = {{"x.weight", filled(8, 32, "U8", 0x3F)},
                               {"x.weight_scale", filled(8, 4, "F8_E4M3", 0x40)},
                               {"x.weight_scale_2", scalar(5)}};
  TempDir dir;
};

TEST_F(EncodedWeight, ComesUnderItsPlainName) {
  using testing::ElementsAre;
  EXPECT_THAT(read(gptq), ElementsAre(35, -14, -30));
  EXPECT_THAT(read(awq), ElementsAre(-7, -7, -15));
  EXPECT_THAT(read(packed), ElementsAre(84, -14, -15));
  EXPECT_THAT(read(fp8), ElementsAre(-6, -6, -9));
  EXPECT_THAT(read(nvfp4), ElementsAre(-60, 15, 15));
}

TEST_F(EncodedWeight, NamesWhatIsWrong) {
  EXPECT_THAT(error(gptq, "x.g_idx", {"64", std::string(256, '\0'), "I32"}),
              HasSubstr("act-order"));
  EXPECT_THAT(error(packed, "x.weight_g_idx", {"64", std::string(256, '\0'), "I32"}),
              HasSubstr("act-order"));
  EXPECT_THAT(error(awq, "x.qzeros", filled(2, 2, "I32", 0)), HasSubstr("x.qzeros has shape"));
  EXPECT_THAT(error(fp8, "x.weight_scale_inv", counting("3,2", 6)), HasSubstr("does not tile"));
  EXPECT_THAT(error(fp8, "x.weight_scale_inv", counting("8,4", 32)), HasSubstr("under 32"));
  EXPECT_THAT(error(fp8, "x.weight", filled(8, 64, "F8_E5M2", 0)), HasSubstr("F8_E5M2"));
  EXPECT_THAT(error(nvfp4, "x.weight_scale", counting("8,4", 32)), HasSubstr("neither MXFP4"));
  EXPECT_THAT(error(nvfp4, "x.pre_quant_scale", counting("64", 64)), HasSubstr("pre_quant_scale"));
}

// The kernels would read these bytes as 480.
TEST_F(EncodedWeight, AnE4M3NanSpoilsItsScale) {
  for (auto [tensors, name] : {std::pair{fp8, "x.weight"}, {nvfp4, "x.weight_scale"}}) {
    tensors[name].bytes.end()[-2] = '\xFF';
    EXPECT_TRUE(std::isnan(read(tensors).back())) << name;
  }
}

TEST_F(EncodedWeight, MutatedFilesAreReadOrRefused) {
  Mutator random;
  for (const StoredTensors& tensors : {gptq, awq, packed, fp8, nvfp4}) {
    for (int round = 0; round < 600; ++round) {
      SafetensorsFile file(tensors);
      file.header = random.json(file.header);
      random.attempt(file.header, [&] { read(file.bytes()); });
    }
  }
  EXPECT_GT(random.accepted(), 30);
  EXPECT_GT(random.refused(), 300);
}

}  // namespace
}  // namespace pd::test

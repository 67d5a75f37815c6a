#include "model/gguf/file.h"

#include <array>

#include "engine/model_text.h"
#include "model/gguf/writer.h"
#include "model/model.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class GgufFile : public testing::Test {
 protected:
  std::string refusal(const std::string& bytes) const {
    return error_of([&] { gguf::Parts(dir.write("a.gguf", bytes)); });
  }

  // `file` in three parts, of which the first has only the metadata.
  std::array<GgufWriter, 3> split() const {
    std::array<GgufWriter, 3> parts = {GgufWriter{.keys = file.keys}};
    for (const auto& tensor : file.tensors) {
      parts[tensor.first.starts_with("blk.0") ? 1 : 2].tensors.insert(tensor);
    }
    for (int index = 0; index < 3; ++index) {
      parts[index].keys["split.no"] = u32(index);
      parts[index].keys["split.count"] = u32(3);
      parts[index].keys["split.tensors.count"] = u32(file.tensors.size());
    }
    return parts;
  }

  std::filesystem::path write_part(int number, const GgufWriter& part) const {
    return dir.write(fmt::format("m-0000{}-of-00003.gguf", number), part.bytes());
  }

  TempDir dir;
  GgufWriter file = GgufWriter::model("llama", GgufWriter::kQ8);
};

TEST_F(GgufFile, ReadsEveryTypeOfValue) {
  file.keys = {{"a", raw(0) + raw<std::uint8_t>(200)},
               {"b", raw(1) + raw<std::int8_t>(-2)},
               {"c", raw(2) + raw<std::uint16_t>(60000)},
               {"d", raw(3) + raw<std::int16_t>(-4)},
               {"e", u32(4'000'000'000)},
               {"f", raw(5) + raw(-6)},
               {"g", f32(0.5)},
               {"h", raw(10) + raw(1ULL << 40)},
               {"i", raw(11) + raw(-9LL)},
               {"j", raw(12) + raw(0.1)},
               {"nested", list({texts({"x"}), floats({1, 2})})},
               {"numbers", floats({1, -2})},
               {"words", texts({"one", "", "three"})},
               {"yes", flag(true)}};
  const gguf::File read(dir.write("a.gguf", file.bytes()));
  const gguf::Metadata& metadata = read.metadata();
  std::vector<double> numbers;
  for (const char key : std::string("abcdefghij")) {
    numbers.push_back(metadata.number({&key, 1}, -1e20, 1e20));
  }
  EXPECT_THAT(numbers, ElementsAre(200, -2, 60000, -4, 4e9, -6, 0.5, 0x1p40, -9, 0.1));
  EXPECT_THAT(metadata.numbers("numbers"), ElementsAre(1, -2));
  EXPECT_THAT(metadata.texts("words"), ElementsAre("one", "", "three"));
  EXPECT_EQ(metadata.flag("yes"), true);
  EXPECT_THAT(error_of([&] { metadata.text("words"); }), HasSubstr("\"words\" must be a string"));
  EXPECT_THAT(error_of([&] { metadata.texts("nested"); }), HasSubstr("a list of strings"));
  EXPECT_THAT(error_of([&] { metadata.integer("g", 0, 1); }), HasSubstr("a whole number"));
}

TEST_F(GgufFile, FindsTensorsAtAnyAlignmentInBothVersions) {
  for (const int alignment : {1, 32, 4096}) {
    file.version = alignment == 32 ? 2 : 3;
    file.alignment = alignment;
    file.keys["general.alignment"] = u32(alignment);
    const gguf::File read(dir.write("a.gguf", file.bytes()));
    for (const auto& [name, tensor] : file.tensors) {
      const auto bytes = read.tensors().at(name).bytes;
      EXPECT_EQ(std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size()),
                tensor.data);
    }
  }
}

TEST_F(GgufFile, RefusesWhatIsNoGguf) {
  EXPECT_THAT(refusal(""), HasSubstr("is empty"));
  EXPECT_THAT(refusal("<!DOCTYPE html>"), HasSubstr("is not a GGUF file"));
  EXPECT_THAT(refusal("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("LFS"));
  EXPECT_THAT(refusal("GGUF" + raw(1)), HasSubstr("GGUF version 1 is not supported"));
  EXPECT_THAT(refusal("GGUF" + raw(3 << 24)), HasSubstr("big-endian"));
}

TEST_F(GgufFile, RefusesCountsBeforeTheySizeAnything) {
  const std::string huge = raw(1ULL << 62);
  EXPECT_THAT(refusal("GGUF" + raw(3) + huge + raw(0ULL)), HasSubstr("tensors, and the limit"));
  EXPECT_THAT(refusal("GGUF" + raw(3) + raw(0ULL) + huge), HasSubstr("keys, and the limit"));
  std::string deep = u32(1);
  for (int level = 0; level < 9; ++level) deep = list({deep});
  const std::map<std::string, std::string> values = {
      {raw(8) + huge, "cut short"},
      {raw(9) + raw(12) + huge, "a list of over"},
      {raw(9) + raw(8) + raw(1ULL << 20), "cut short"},
      {deep, "8 levels"},
      {raw(13), "unknown type 13"}};
  for (const auto& [value, message] : values) {
    file.keys["general.name"] = value;
    EXPECT_THAT(refusal(file.bytes()), HasSubstr(message));
  }
}

TEST_F(GgufFile, RefusesTensorsThatDoNotFit) {
  const std::vector<std::pair<GgufWriter::Tensor, std::string>> cases = {
      {{.shape = {1, 1, 1, 1, 1}}, "5 dimensions"},
      {{.shape = {1ULL << 40, 32}}, "a dimension of"},
      {{.shape = {1 << 16, 1 << 16, 1 << 16, 1 << 14}}, "truncated"},  // 2^64 bytes
      {{.shape = {1}, .shift = 1ULL << 63}, "truncated"},
      {{.shape = {1}, .shift = 4}, "out of line"},
      {{.shape = {1, 48}, .type = GgufWriter::kQ8}, "partial blocks"},
      {{.shape = {1024}}, "overlap"}};
  for (const auto& [tensor, message] : cases) {
    file.tensors["a"] = tensor;
    EXPECT_THAT(refusal(file.bytes()), HasSubstr(message));
  }
}

TEST_F(GgufFile, RefusesEveryTruncation) {
  const std::string bytes = file.bytes();
  for (std::size_t size = 0; size < bytes.size(); size += size < file.header().size() ? 7 : 997) {
    EXPECT_THAT(refusal(bytes.substr(0, size)), HasSubstr("download it again")) << size;
  }
  EXPECT_THAT(refusal(bytes.substr(0, bytes.size() - 1)), HasSubstr("is truncated"));
}

TEST_F(GgufFile, OpensASplitModelByAnyPart) {
  const auto parts = split();
  for (const auto& path :
       {write_part(1, parts[0]), write_part(2, parts[1]), write_part(3, parts[2])}) {
    EXPECT_EQ(load_model(path, read_config(path))->layers.size(), 2);
  }
}

TEST_F(GgufFile, ExplainsPartsThatDoNotBelongTogether) {
  auto parts = split();
  const auto first = write_part(1, parts[0]);
  const auto open = [&] { gguf::Parts{first}; };
  write_part(2, parts[1]);
  EXPECT_THAT(error_of(open), HasSubstr("m-00003-of-00003.gguf is missing"));
  write_part(3, parts[1]);
  EXPECT_THAT(error_of(open), HasSubstr("is not part 3 of 3"));
  parts[2].tensors.erase("output_norm.weight");
  write_part(3, parts[2]);
  EXPECT_THAT(error_of(open), HasSubstr("hold 19 tensors and not 20"));
  parts[2].add("blk.0.ffn_norm.weight", {32});
  write_part(3, parts[2]);
  EXPECT_THAT(error_of(open), HasSubstr("from an earlier part"));
  EXPECT_THAT(refusal(parts[1].bytes()), HasSubstr("names such as model-00001-of-00003.gguf"));
}

TEST_F(GgufFile, SurvivesDamageToItsHeader) {
  file.add_pieces({{"▁", -3}, {"a", -4}, {"b", -5}, {"▁a", -1}, {"ab", -2}, {"<0x63>", 0}});
  file.add("rope_freqs.weight", {8});
  file.keys["tokenizer.ggml.eos_token_id"] = u32(2);
  file.keys["tokenizer.chat_template"] = text("{{ bos_token }}");
  file.keys["llama.attention.sliding_window"] = u32(8);
  file.keys["llama.rope.scaling.type"] = text("yarn");
  file.keys["llama.rope.scaling.factor"] = f32(2);
  const std::string header = file.header();
  const std::string data = file.bytes().substr(header.size());
  Mutator mutator;
  for (int round = 0; round < 2000; ++round) {
    const std::string damaged = mutator.bytes(header);
    const auto path = dir.write("a.gguf", damaged + data);
    mutator.attempt(damaged, [&] {
      const auto model = load_model(path, read_config(path));
      std::vector<float> row(model->spec.hidden);
      for (const Matrix& matrix : {model->head, model->layers.back().attention.q}) {
        matrix.read_row(matrix.rows - 1, row.data());
        matrix.release({1, matrix.rows});
      }
      ModelText model_text(path, {});
      model_text.has_chat_template();
      model_text.tokenizer().encode("ab abc</s>", true);
    });
  }
  EXPECT_GT(mutator.accepted(), 50);
  EXPECT_GT(mutator.refused(), 1000);
}

}  // namespace
}  // namespace pd::test

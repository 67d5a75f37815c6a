// MLX's quantised tensors in a safetensors file. tests/oracles/test_mlx.py holds them to MLX.

#include "model/bit_stream.h"
#include "model/safetensors.h"
#include "safetensors_writer.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

constexpr int kRows = 3;
constexpr int kCols = 256;

class MlxTensor : public testing::Test {
 protected:
  // Scales and biases both count up from 0.
  StoredTensors stored(int bits, int group, DType type = DType::kF16) {
    codes.clear();
    std::string stream(kRows * kCols * bits / 8, '\0');
    for (int at = 0; at < kRows * kCols * bits; ++at) {
      if (at % bits == 0) codes.push_back(random.below(1 << bits));
      const int bit = codes.back() >> at % bits & 1;
      stream[at / 8] = static_cast<char>(stream[at / 8] | bit << at % 8);
    }
    const StoredTensor factors =
        counting(fmt::format("{},{}", kRows, kCols / group), kRows * kCols / group, type);
    return {{"x.weight", {fmt::format("{},{}", kRows, kCols * bits / 32), stream, "U32"}},
            {"x.scales", factors},
            {"x.biases", factors}};
  }

  std::vector<float> read(const std::string& file) const {
    dir.write("model.safetensors", file);
    const auto source = open_safetensors(dir.path());
    const Matrix matrix = source->get("x.weight", {kRows, kCols});
    matrix.release({1, kRows});
    std::vector<float> weights(std::size_t{kRows} * kCols);
    for (int row = 0; row < kRows; ++row) matrix.read_row(row, &weights[std::size_t{kCols} * row]);
    return weights;
  }

  std::string error(const StoredTensors& tensors) const {
    return error_of([&] { read(SafetensorsFile(tensors).bytes()); });
  }

  TempDir dir;
  Mutator random;
  std::vector<std::uint8_t> codes;
};

TEST_F(MlxTensor, DecodesAndPacksEveryWidthAndGroupSize) {
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const auto& [group, type] :
         {std::pair{32, DType::kF16}, {64, DType::kBF16}, {128, DType::kF32}}) {
      const StoredTensors tensors = stored(bits, group, type);
      std::vector<float> expected(codes.size());
      for (int at = 0; at < std::ssize(codes); ++at) {
        const int factor = at / group;
        expected[at] = static_cast<float>(factor * codes[at] + factor);
      }
      EXPECT_EQ(read(SafetensorsFile(tensors).bytes()), expected) << bits << " in " << group;

      std::string packed(codes.size() * bits / 8, '\0');
      pack_codes(codes, bits, reinterpret_cast<std::byte*>(packed.data()));
      EXPECT_EQ(packed, tensors.at("x.weight").bytes) << bits;
    }
  }
}

TEST_F(MlxTensor, NamesWhatIsWrong) {
  for (const auto& [bits, group] : {std::pair{1, 32}, {7, 32}, {4, 16}, {4, 256}}) {
    EXPECT_THAT(error(stored(bits, group)), HasSubstr("is not 2 to 6 or 8 bits in groups of"));
  }
  const auto with = [&](const std::string& name, const StoredTensor& tensor) {
    StoredTensors tensors = stored(4, 64);
    tensors.erase(name);
    if (!tensor.shape.empty()) tensors[name] = tensor;
    return error(tensors);
  };
  EXPECT_THAT(with("x.scales", {}), HasSubstr("lacks the tensor x.scales"));
  EXPECT_THAT(with("x.biases", {}), HasSubstr("lacks the tensor x.biases"));
  EXPECT_THAT(with("x.scales", {"3,4", "123456789012", "U8"}), HasSubstr("U8"));
  EXPECT_THAT(with("x.scales", counting("2,4", 8)), HasSubstr("x.scales has shape [2, 4]"));
  EXPECT_THAT(with("x.biases", counting("3,4", 12, DType::kBF16)), HasSubstr("two types"));
  EXPECT_THAT(with("x.weight", {"3,32", "1234", "U32"}), HasSubstr("has 4 bytes"));
}

TEST_F(MlxTensor, MutatedFilesAreReadOrRefused) {
  const SafetensorsFile whole(stored(3, 64));
  for (int round = 0; round < 800; ++round) {
    SafetensorsFile file = whole;
    file.header = random.json(file.header);
    random.attempt(file.header,
                   [&] { read(round % 4 == 0 ? random.bytes(whole.bytes()) : file.bytes()); });
  }
  EXPECT_GT(random.accepted(), 30);
  EXPECT_GT(random.refused(), 100);
}

}  // namespace
}  // namespace pd::test

// Which copies of a model may prefill for which.

#include <cmath>
#include <nlohmann/json.hpp>

#include "backends/remote/fingerprint.h"
#include "backends/remote/identity.h"
#include "base/random.h"
#include "model/gguf/writer.h"
#include "model/quantiser.h"
#include "model/safetensors_writer.h"
#include "support/quantised_models.h"
#include "support/support.h"

namespace pd::remote {
namespace {

using enum DType;
using testing::AllOf;
using testing::HasSubstr;

Json sent(const Model& model) { return Json::parse(describe_model(model).dump()); }

std::shared_ptr<Model> random_model(const WeightOptions& options) {
  return std::const_pointer_cast<Model>(
      load_model({}, read_config(test::fixture("quantised/whole_blocks")), options));
}

// A file's tensors, as they go from one tool to the next. They begin as f32.
class Copy {
 public:
  using Edit = std::function<void(const std::string& name, std::span<float> values)>;

  Copy& as(DType type, const Edit& edit = [](auto&, auto) {}) {
    for (auto& [name, stored] : model_->stored) {
      std::vector<float> values(std::size_t{1} * stored.rows * stored.cols);
      for (int row = 0; row < stored.rows; ++row) stored.read_row(row, &values[row * stored.cols]);
      edit(name, values);
      stored = {type, stored.rows, stored.cols};
      std::byte* data = model_->converted.emplace_back(stored.bytes()).data();
      convert(values.data(), kF32, data, type, values.size());
      stored.data = data;
    }
    return *this;
  }

  // The matrices whose names have `part`.
  Copy& quantised(int bits, std::string_view part = "") {
    for (auto& [name, stored] : model_->stored) {
      if (stored.rows == 1 || stored.quantised || name.find(part) == std::string::npos) continue;
      stored = Matrix::of(*model_->quantisers.emplace_back(make_quantiser(stored, bits)),
                          stored.rows, stored.cols);
    }
    return *this;
  }

  Json described() const { return sent(*model_); }

 private:
  std::shared_ptr<Model> model_ = random_model({.type = kF32, .random = true});
};

Copy::Edit one_weight(const std::string& tensor, float factor) {
  return [=](const std::string& name, std::span<float> values) {
    if (name == tensor) values.back() *= factor;
  };
}

// Like a light fine-tune: `share` is the change's deviation, over the weights' own.
Copy::Edit noise(float share) {
  return [=](const std::string& name, std::span<float> values) {
    if (name.find("_proj") == std::string::npos) return;
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] += (random_unit(name.size(), i) - 0.5F) * std::sqrt(12.0F) * 0.06F * share;
    }
  };
}

void expect_equals(const Json& a, const Json& b) {
  EXPECT_EQ(find_mismatch(a, b), "");
  EXPECT_EQ(find_mismatch(b, a), "");
}

void expect_finer(const Json& fine, const Json& coarse) {
  EXPECT_EQ(find_mismatch(coarse, fine), "");
  EXPECT_THAT(find_mismatch(fine, coarse),
              AllOf(HasSubstr("coarser than ours"), HasSubstr("--allow-coarser-peer")));
  EXPECT_EQ(find_mismatch(fine, coarse, true), "");
}

void expect_other_model(const Json& a, const Json& b, const std::string& tensor = "_proj") {
  const auto names_it = AllOf(HasSubstr("weights differ"), HasSubstr(tensor));
  EXPECT_THAT(find_mismatch(a, b, true), names_it);
  EXPECT_THAT(find_mismatch(b, a, true), names_it);
}

const std::string kDown = "model.layers.0.mlp.down_proj.weight";

TEST(Weights, OneChangedWeightInAnyTensorIsNamed) {
  const auto model = random_model({.random = true});
  const Json sound = describe_model(*model);
  for (const auto& [name, stored] : model->stored) {
    auto* lowest_bit = const_cast<std::byte*>(stored.row(stored.rows - 1) + stored.row_bytes() - 2);
    *lowest_bit ^= std::byte{1};
    expect_other_model(sound, describe_model(*model), name);
    *lowest_bit ^= std::byte{1};
  }
  expect_equals(sound, describe_model(*model));
}

TEST(Weights, EveryTypeIsComparedExactlyWithItself) {
  for (const DType type : {kF32, kF16, kBF16}) {
    const float slightly = type == kF32 ? 1 + 0x1p-22F : type == kF16 ? 1.001F : 1.01F;
    expect_other_model(Copy().as(type).described(),
                       Copy().as(type).as(type, one_weight(kDown, slightly)).described(), kDown);
  }
  for (const int bits : {8, 4}) {
    expect_other_model(Copy().quantised(bits).described(),
                       Copy().as(kF32, one_weight(kDown, -9)).quantised(bits).described(), kDown);
  }
}

TEST(Weights, ACopyThatHoldsTheSameValuesIsNoCoarser) {
  const Json bf16 = Copy().as(kBF16).described();
  const Json bf16_as_f16 = Copy().as(kBF16).as(kF16).described();
  const Json bf16_as_f32 = Copy().as(kBF16).as(kF32).described();
  expect_equals(bf16, bf16_as_f16);
  expect_equals(bf16, bf16_as_f32);
  expect_equals(bf16_as_f16, bf16_as_f32);
  expect_equals(Copy().as(kF16).described(), Copy().as(kF16).as(kF32).described());
}

TEST(Weights, RoundingMakesACoarserCopyOfTheSameModel) {
  const std::vector<Json> finest_first = {
      Copy().described(), Copy().as(kF16).described(), Copy().as(kBF16).described(),
      Copy().as(kBF16).quantised(8).described(), Copy().quantised(4).described()};
  for (std::size_t fine = 0; fine < finest_first.size(); ++fine) {
    for (std::size_t coarse = fine + 1; coarse < finest_first.size(); ++coarse) {
      SCOPED_TRACE(fmt::format("{} and {}", fine, coarse));
      expect_finer(finest_first[fine], finest_first[coarse]);
    }
  }
  expect_finer(finest_first[1], Copy().as(kF16).as(kBF16).described());
  expect_finer(finest_first[0], Copy().as(kBF16).as(kF16).described());
  expect_finer(Copy().as(kF16).as(kF32).described(), finest_first[2]);
}

TEST(Weights, AnotherPlainTypeHidesNoChange) {
  const Json bf16 = Copy().as(kBF16).described();
  for (const DType type : {kF32, kF16}) {
    expect_other_model(bf16, Copy().as(kBF16).as(type, noise(0.004F)).described());
    expect_other_model(bf16, Copy().as(kBF16).as(type, one_weight(kDown, 1.01F)).described(),
                       kDown);
  }
  expect_other_model(Copy().as(kF16).described(),
                     Copy().as(kF16).as(kF32, one_weight(kDown, 1.001F)).described(), kDown);
}

TEST(Weights, AQuantisedCopyHidesOnlyWhatIsWithinItsRounding) {
  for (const auto& [bits, share] : {std::pair{8, 0.004F}, {4, 0.05F}}) {
    expect_other_model(Copy().as(kBF16).quantised(bits).described(),
                       Copy().as(kBF16, noise(share)).described());
  }
}

TEST(Weights, WhatCountsIsThePrecisionInUse) {
  const Json bf16 = sent(*random_model({.random = true}));
  const Json q8 = sent(*random_model({.bits = 8, .random = true}));
  const Json q4 = sent(*random_model({.bits = 4, .random = true}));
  expect_finer(bf16, q8);
  expect_finer(q8, q4);
  expect_equals(q4, q4);
  EXPECT_THAT(find_mismatch(bf16, q4), HasSubstr("_proj.weight is q4 there and bf16 here"));
}

TEST(Weights, AMixedFileIsJudgedTensorByTensor) {
  const Json fine_down = Copy().quantised(8, "down").quantised(4).described();
  const Json fine_up = Copy().quantised(8, "up").quantised(4).described();
  expect_finer(fine_down, Copy().quantised(4).described());
  EXPECT_THAT(find_mismatch(fine_down, fine_up), HasSubstr(kDown + " is q4 there and q8 here"));
  EXPECT_THAT(find_mismatch(fine_up, fine_down), HasSubstr("up_proj.weight is q4 there"));
  expect_other_model(
      fine_down,
      Copy().as(kF32, one_weight(kDown, -9)).quantised(8, "down").quantised(8).described(), kDown);
}

TEST(Weights, AGgufFileMatchesItsFolderThoughItsRowsAreInAnotherOrder) {
  const test::TempDir dir;
  test::GgufWriter file = test::GgufWriter::model();
  const Config config = read_config(dir.write("f32.gguf", file.bytes()));
  const auto gguf = load_model(dir.path() / "f32.gguf", config);

  // In the file, each number of row r is r.
  const auto folder = [&](bool halves_apart, const WeightOptions& options = {}) {
    test::StoredTensors tensors = {{"model.norm.weight", test::counting("32", 32)}};
    for (const auto& [name, stored] : gguf->stored) {
      const bool rotated = halves_apart && (name.find("q_proj") != std::string::npos ||
                                            name.find("k_proj") != std::string::npos);
      test::StoredTensor& tensor = tensors[name];
      tensor = {stored.rows == 1 ? "32" : fmt::format("{},32", stored.rows), "", "F32"};
      for (int at = 0; at < stored.rows * 32; ++at) {
        const int row = at / 32;
        const int value = rotated ? row / 16 * 16 + row % 8 * 2 + row % 16 / 8 : row;
        tensor.bytes += test::raw(static_cast<float>(stored.rows == 1 ? at + 1 : value));
      }
    }
    dir.write("model.safetensors", test::SafetensorsFile(tensors).bytes());
    return sent(*load_model(dir.path(), {.spec = config.spec}, options));
  };
  expect_equals(sent(*gguf), folder(true));
  expect_equals(sent(*gguf), folder(true, {.type = kF16}));
  expect_other_model(sent(*gguf), folder(false), "k_proj");

  file = test::GgufWriter::model("llama", test::GgufWriter::kQ8);
  const Json q8 = sent(*load_model(dir.write("q8.gguf", file.bytes()), config));
  expect_finer(folder(true), q8);
  file.tensors["blk.1.attn_k.weight"].data.back() ^= 1;
  expect_other_model(q8, sent(*load_model(dir.write("other.gguf", file.bytes()), config)),
                     "layers.1.self_attn.k_proj");
}

// Another's rows, with one bit of one part of the last changed.
class Spoiled : public Quantised {
 public:
  Spoiled(const Quantised& sound, int part)
      : Quantised(sound.scheme(), sound.name()), sound_(sound), part_(part) {}

  void decode(int row, CodedRow& out) const override {
    sound_.decode(row, out);
    if (row < 2) return;
    if (part_ == 0) out.codes.back() ^= 1;
    if (part_ == 1) out.scales.back() ^= std::byte{1};
    if (part_ == 2) out.mins.back() ^= std::byte{1};
    if (part_ == 3) out.group_scales.back() ^= 1;
    if (part_ == 4) out.group_mins.back() ^= 1;
  }

 private:
  const Quantised& sound_;
  int part_;
};

TEST(Fingerprint, CoversFactorsThatAreKeptApartFromTheCodes) {
  const auto sound = test::random_quantised(grouped_scheme(4), 3, 256, 1, 1);
  for (int part = 0; part <= 5; ++part) {
    const Spoiled other(*sound, part);
    const auto prints =
        fingerprints(std::array{Matrix::of(*sound, 3, 256), Matrix::of(other, 3, 256)}, 1);
    EXPECT_EQ(prints[0].stored == prints[1].stored, part == 5) << part;
  }
}

TEST(Fingerprint, EveryF16AgreesWithItsBf16) {
  std::vector<std::uint16_t> f16;
  for (int bits = 0; bits < 0x10000; ++bits) {
    if ((bits & 0x7C00) != 0x7C00) f16.push_back(bits);
  }
  const int count = static_cast<int>(f16.size());
  std::vector<std::uint16_t> bf16(count);
  convert(f16.data(), kF16, bf16.data(), kBF16, count);
  const auto prints = fingerprints(
      std::array{Matrix{kF16, 1, count, reinterpret_cast<const std::byte*>(f16.data())},
                 Matrix{kBF16, 1, count, reinterpret_cast<const std::byte*>(bf16.data())}},
      1);
  EXPECT_EQ(prints[0].common, prints[1].common);
  EXPECT_EQ(prints[0].needs, kF16);
}

TEST(Fingerprint, ThreadsShareALargeTensorAndRowsCannotTradePlaces) {
  constexpr int kRows = 5000;  // three tasks
  constexpr int kCols = 2000;
  std::vector<std::uint16_t> values(std::size_t{kRows} * kCols);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = random_bits(0, i);
  const std::array tensor = {
      Matrix{kBF16, kRows, kCols, reinterpret_cast<const std::byte*>(values.data())}};
  const std::uint64_t sound = fingerprints(tensor, 1)[0].stored;
  EXPECT_EQ(fingerprints(tensor, 3)[0].stored, sound);
  std::swap_ranges(values.end() - 2 * kCols, values.end() - kCols, values.end() - kCols);
  EXPECT_NE(fingerprints(tensor, 3)[0].stored, sound);
}

}  // namespace
}  // namespace pd::remote

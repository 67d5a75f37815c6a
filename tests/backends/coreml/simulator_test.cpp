// The package reader and the simulator, on small programs.

#include "backends/coreml/sim/simulator.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "backends/coreml/half.h"
#include "backends/coreml/package/builder.h"
#include "backends/coreml/package/format.h"
#include "backends/coreml/package/reader.h"
#include "backends/coreml/sim/kernels.h"
#include "base/error.h"
#include "base/files.h"
#include "base/random.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::coreml {
namespace {

using test::error_of;
using testing::HasSubstr;

Fill halves(const std::vector<float>& values) {
  return [values](std::byte* data) {
    convert(values.data(), DType::kF32, data, DType::kF16, values.size());
  };
}

class Simulator : public testing::Test {
 protected:
  // y = weight * x, for two tokens of five channels.
  static Draft projection() {
    Builder ops;
    const Variable x = ops.input("x", {1, 5, 1, 2});
    const Variable weight = ops.constant({2, 5, 1, 1}, halves({1, 2, 3, 4, 5, 0, 0, 0, 0, 16384}));
    ops.output(ops.conv(x, weight, nullptr), "y");
    return ops.finish();
  }

  std::unique_ptr<LoadedPackage> load(const Draft& draft) {
    write_package(draft, path);
    return simulator->load(path, kOnlyFunction);
  }

  std::string refusal(const std::function<void(Op& conv)>& change) {
    Draft draft = projection();
    change(draft.functions[0].ops.back());
    draft.functions[0].outputs = {draft.functions[0].ops.back().output};
    return error_of([&] { load(draft); });
  }

  const test::TempDir dir;
  const std::filesystem::path path = dir.path() / "test.mlpackage";
  const std::unique_ptr<Executor> simulator = make_simulator(2);
};

TEST_F(Simulator, RoundsAsF16Does) {
  std::vector<float> values = {65519.99F, 65520, -1e30F, 0x1p-25F, 0x1.8p-24F, -0.0F, 2049, 2051};
  for (int i = 0; i < 20003; ++i)
    values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(random_bits(1, i))));
  std::vector<float> rounded = values;
  EXPECT_EQ(sim::best_kernels().round(rounded.data(), rounded.size(), sim::kF16Limit), 65504);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const float expected = from_half(to_half(values[i]));
    ASSERT_TRUE(rounded[i] == (std::isnan(expected) ? 0 : expected)) << values[i];
  }
}

TEST_F(Simulator, HasTheWorstErrorMeasuredForTanh) {
  constexpr int kCount = 4096;
  Builder ops;
  ops.output(ops.tanh(ops.input("x", {kCount})), "y");
  const auto package = load(ops.finish());
  std::vector<Half> x(kCount), y(kCount);
  for (int i = 0; i < kCount; ++i) x[i] = to_half(static_cast<float>(i - 2048) / 256);
  package->write("x", {0, kCount}, x);
  package->predict({{"y", y}});
  float worst = 0;
  for (int i = 0; i < kCount; ++i)
    worst = std::max(worst, std::abs(from_half(y[i]) - std::tanh(from_half(x[i]))));
  EXPECT_NEAR(worst, 0.0017, 0.0001);
}

TEST_F(Simulator, OverflowsAProductAtHalfOfF16sRange) {
  const auto package = load(projection());
  std::vector<Half> y(4);
  package->write("x", {0, 2}, std::vector(10, to_half(1)));
  package->write("x", {1, 2}, to_halves(std::vector<float>{1, 1, 1, 1, 2}));
  package->predict({{"y", y}});
  EXPECT_THAT(y, testing::ElementsAre(to_half(15), to_half(20), to_half(16384), to_half(INFINITY)));
  package->write("x", {1, 2}, to_halves(std::vector<float>{0, 0, 0, 0, 1.999F}));
  package->predict({{"y", y}});
  EXPECT_EQ(package->largest_activation(), 32752);
}

TEST_F(Simulator, RefusesWrongArrays) {
  const auto package = load(projection());
  std::vector<Half> x(10);
  EXPECT_THAT(error_of([&] { package->write("x", {0, 1}, x); }), HasSubstr("given 10 numbers"));
  EXPECT_THAT(error_of([&] { package->write("x", {1, 3}, x); }), HasSubstr("columns 1 to 2"));
  EXPECT_THAT(error_of([&] { package->write("z", {0, 2}, x); }), HasSubstr("no array z"));
  EXPECT_THAT(error_of([&] { package->predict({{"y", x}}); }), HasSubstr("given 10 numbers"));
  EXPECT_THAT(error_of([&] { simulator->load(path, "other"); }), HasSubstr("no function other"));
}

TEST_F(Simulator, RefusesWrongOps) {
  EXPECT_THAT(refusal([](Op& op) { op.inputs.erase("pad"); }), HasSubstr("pad is missing"));
  EXPECT_THAT(refusal([](Op& op) { op.inputs["speed"] = {"x"}; }), HasSubstr("speed is unknown"));
  EXPECT_THAT(refusal([](Op& op) { op.inputs["groups"] = op.inputs["pad"]; }),
              HasSubstr("wrong type"));
  EXPECT_THAT(refusal([](Op& op) { op.inputs["weight"] = {"x"}; }), HasSubstr("not a constant"));
  EXPECT_THAT(refusal([](Op& op) { op.inputs["x"] = {"later"}; }),
              HasSubstr("before it is defined"));
  EXPECT_THAT(refusal([](Op& op) { op.output.type.shape[1] = 3; }), HasSubstr("not as declared"));
  EXPECT_THAT(refusal([](Op& op) { op.type = "gather"; }), HasSubstr("not simulated"));
}

TEST_F(Simulator, RefusesWrongDescriptionsAndBlobs) {
  Draft draft = projection();
  draft.functions[0].outputs[0].type.shape[3] = 7;
  EXPECT_THAT(error_of([&] { load(draft); }), HasSubstr("description disagrees"));
  for (const std::uint64_t offset : {0ULL, 65ULL, 128ULL, ~63ULL}) {
    draft = projection();
    draft.functions[0].ops[0].attributes.at("val").blob = offset;
    EXPECT_THAT(error_of([&] { load(draft); }), HasSubstr("at offset"));
  }
  load(projection());
  std::filesystem::resize_file(path / kWeightFile, projection().weight_file_bytes() - 1);
  EXPECT_THAT(error_of([&] { simulator->load(path, kOnlyFunction); }),
              HasSubstr("outside the weight file"));
}

// Every op, so that every check is reached. A damaged package is refused, or else it runs.
TEST_F(Simulator, SurvivesDamagedFiles) {
  Builder ops;
  const Variable x = ops.input("x", {1, 4, 1, 3});
  const auto levels = [](std::byte* data) { std::memset(data, 3, 16); };
  const Variable weight = ops.quantized({4, 4, 1, 1}, levels, halves({1, 2, 3, 4}));
  const Variable bias = ops.constant({4}, halves({1, 2, 3, 4}));
  Variable y = ops.layer_norm(ops.conv(x, weight, &bias), 1, 1e-3F);
  y = ops.conv(y,
               ops.palettised(
                   {4, 4, 1, 1}, 4, [](std::byte* data) { std::memset(data, 33, 8); },
                   halves(std::vector(16, 1.F))),
               nullptr);
  y = ops.conv(ops.concat({y, ops.reduce_max(y, {3})}, 3),
               ops.constant({4, 1, 1, 2}, halves(std::vector(8, 1.F))), &bias);
  y = ops.reshape(ops.slice(ops.concat({y, ops.tanh(y)}, 1), 1, {2, 6}), {1, 2, 2, 3});
  y = ops.softmax(ops.matmul(y, true, y, false), 3);
  ops.output(ops.add(y, ops.mul(y, ops.scalar(2))), "y");
  Draft draft = ops.finish();
  draft.functions.emplace_back(draft.functions[0]).name = "other";
  load(draft);

  test::Mutator mutator;
  constexpr int kTrials = 900;
  const std::vector<Half> input(12, to_half(1));
  std::vector<Half> output(18);
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto file = path / (trial % 9 == 0   ? kManifestFile
                              : trial % 9 == 1 ? kWeightFile
                                               : kModelFile);
    const std::string original = read_file(file);
    write_file(file, trial % 9 == 0 ? mutator.json(original) : mutator.bytes(original));
    mutator.attempt(fmt::format("trial {}", trial), [&] {
      const auto package = simulator->load(path, kOnlyFunction);
      package->write("x", {0, 3}, input);
      package->predict({{"y", output}});
    });
    write_file(file, original);
  }
  EXPECT_GT(mutator.refused(), kTrials / 2);
  EXPECT_GT(mutator.accepted(), 0);
}

}  // namespace
}  // namespace pd::coreml

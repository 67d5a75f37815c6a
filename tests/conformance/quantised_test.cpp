// Every device on every kind of quantised weights, against `reference` on the same weights.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "conformance/devices.h"
#include "device/compare.h"
#include "model/quantiser.h"
#include "support/models.h"
#include "support/quantised_models.h"
#include "support/support.h"

namespace pd::test {
namespace {

class QuantisedWeights : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!device.unavailable().empty()) GTEST_SKIP() << device.unavailable();
  }

  // The last token of each prompt is a decode step; the rest make steps of 1, 6 and 80 + 19.
  void check(const std::shared_ptr<const Model>& model) const {
    const auto runner = device.load(model);
    const auto helper = device.backend->decodes() ? nullptr : all_devices().front().load(model);
    Runner& decode = helper ? *helper : *runner;
    const std::vector<Token> prompt = random_tokens(1, 100, model->spec.vocab);
    const Truth truth(model, prompt);
    for (const int length : {2, 7, 100}) {
      const Trace trace = trace_prompt(*runner, decode, 1, model->spec.layer_count(),
                                       std::span(prompt).first(length));
      decode.close(1);
      const Disagreement found =
          compare(trace, {truth.kv_before(length), truth.logits[length - 1]});
      EXPECT_LE(found.worst_kv(), device.tolerance.kv + device.int8.kv) << length << " tokens";
      EXPECT_LE(found.logprob, device.tolerance.logprob + device.int8.logprob)
          << length << " tokens";
    }
  }

  const Device device = GetParam();
};

TEST_P(QuantisedWeights, EachScheme) {
  for (const Scheme& scheme : sample_schemes()) {
    SCOPED_TRACE(describe(scheme));
    ASSERT_TRUE(scheme.supported());
    check(quantised_model("whole_blocks", {scheme}));
  }
}

// Neighbours differ in scheme, and in the second model some are not quantised at all.
TEST_P(QuantisedWeights, MixedInOneModel) {
  for (const char* name : {"whole_blocks", "odd_blocks"}) {
    SCOPED_TRACE(name);
    check(quantised_model(name, sample_schemes()));
  }
}

TEST_P(QuantisedWeights, QuantisedWhileLoading) {
  std::vector<std::string> folders = {"quantised/odd_blocks"};
  for (const char* family : kFamilies) folders.push_back(std::string("families/") + family);
  for (const std::string& name : folders) {
    for (const int bits : {8, 4}) {
      SCOPED_TRACE(name + " at " + std::to_string(bits) + " bits");
      const std::filesystem::path folder = fixture(name);
      check(load_model(folder, read_config(folder), {.bits = bits, .random = true}));
    }
  }
}

TEST_P(QuantisedWeights, WithEachFeature) {
  std::string refused;
  std::vector families(kFeatureFamilies.begin(), kFeatureFamilies.end());
  families.insert(families.end(), kHybridFamilies.begin(), kHybridFamilies.end());
  for (const char* family : families) {
    SCOPED_TRACE(family);
    const auto model = steady_model(family, 4);
    // Beside a small embedding, each random branch replaces the residual, and a state, which is a
    // product of three inputs, multiplies their rounding. So the embedding is made a branch's size.
    if (device.int8.kv > 0 && model->spec.state_bytes() > 0) {
      model->spec.embedding_scale = std::max(model->spec.embedding_scale, 32.0F);
    }
    if (device.refusal(*model).empty()) {
      check(model);
    } else {
      refused += std::string(" ") + family;
    }
  }
  if (!refused.empty()) GTEST_SKIP() << "it refuses" << refused;
}

TEST_P(QuantisedWeights, ExpertsWhoseGateAndUpDiffer) {
  const auto model = steady_model("gpt_oss");
  if (!device.refusal(*model).empty()) GTEST_SKIP() << device.refusal(*model);
  for (LayerWeights& w : model->layers) {
    for (MlpWeights& expert : w.experts.each) {
      model->quantisers.push_back(make_quantiser(expert.gate, 8));
      expert.gate = Matrix::of(*model->quantisers.back(), expert.gate.rows, expert.gate.cols);
    }
  }
  check(model);
}

// Rounding to whole numbers, of weights or of activations, can make a NaN look like any other.
TEST_P(QuantisedWeights, NanOrInfiniteWeightIsAnErrorAndNeverAToken) {
  if (!device.backend->decodes()) GTEST_SKIP() << "it gives no tokens";
  for (const int place : {0, 1, 2}) {
    for (const auto& [bad, bits] : {std::pair{NAN, 8}, {-INFINITY, 4}}) {
      const auto model = quantised_model("odd_blocks", {symmetric_scheme(bits)});
      LayerWeights& w = model->layers[0];
      Matrix& matrix = *std::array{&w.attention.k, &w.mlp.gate, &w.mlp.down}[place];
      std::vector<float> weights(static_cast<std::size_t>(matrix.rows) * matrix.cols, 0.01F);
      weights[matrix.cols + 37] = bad;
      const auto rounded = make_quantiser(
          {DType::kF32, matrix.rows, matrix.cols, std::as_bytes(std::span(weights)).data()}, bits);
      matrix.quantised = rounded.get();
      const auto runner = device.load(model);
      for (const int length : {1, 20}) {
        runner->open(length, std::nullopt);
        const Item item = {.seq = static_cast<SeqId>(length),
                           .tokens = random_tokens(1, length, model->spec.vocab),
                           .outputs = 1};
        const ItemResult result = run_item(*runner, {0, model->spec.layer_count()}, item);
        EXPECT_THAT(result.error, testing::HasSubstr("NaN")) << bad << ", " << length << " tokens";
        EXPECT_TRUE(result.tokens.empty());
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, QuantisedWeights, testing::ValuesIn(all_devices()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace pd::test

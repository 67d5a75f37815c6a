// What is particular to mlx. The contract that it shares with other devices is in conformance/.

#include "backends/mlx/mlx.h"

#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "device/compare.h"
#include "model/quantiser.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

TEST(MlxModule, OneThatCannotBeLoadedLeavesTheDeviceUnavailable) {
  const TempDir folder;
  for (const auto& path : {folder.path() / "missing.so", folder.write("damaged.so", "text")}) {
    const auto backend = make_mlx_backend({.module = path});
    const DeviceInfo device = backend->devices().at(0);
    EXPECT_FALSE(device.available);
    EXPECT_THAT(device.detail, HasSubstr(path.filename().string()));
    EXPECT_THAT(device.detail, HasSubstr("run `make`"));
    EXPECT_EQ(error_of([&] { backend->load(family_model("llama2"), {}); }), device.detail);
  }
}

class Mlx : public testing::Test {
 protected:
  void SetUp() override {
    const DeviceInfo device = backend->devices().front();
    if (!device.available) GTEST_SKIP() << device.detail;
  }

  const std::unique_ptr<Backend> backend = make_mlx_backend();
  const std::shared_ptr<const Model> model = family_model("llama1");  // f32 on every device
  const Range all = {0, model->spec.layer_count()};
  const std::vector<Token> prompt = random_tokens(1, 300, model->spec.vocab);
};

TEST_F(Mlx, TheModulesErrorsKeepTheirType) {
  EXPECT_THAT(error_of([&] { backend->load(model, {})->collect(); }), HasSubstr("no step"));
  EXPECT_THAT(error_of([&] { backend->load(model, {.kv_bytes = 1}); }), HasSubstr("no memory"));
}

TEST_F(Mlx, CanKeepToTheWeightsOwnWidth) {
  const auto narrow = make_mlx_backend({.narrow_on_cpu = true});
  for (const char* family : {"llama1", "llama2", "llama3"}) {
    const auto stored = family_model(family);
    const auto runner = narrow->load(stored, {});
    const Trace trace =
        trace_prompt(*runner, *runner, 1, stored->spec.layer_count(), std::vector<Token>{1, 2, 3});
    EXPECT_EQ(size_of(trace.kv.at(0).type), size_of(stored->type()));
  }
}

// The residual, and what goes into and comes out of each down product, are far beyond f16.
TEST_F(Mlx, GemmasLargeNumbersSurviveAGpusTypes) {
  const auto narrow = make_mlx_backend({.narrow_on_cpu = true});
  for (const char* family : {"gemma3", "gemma4_edge", "gemma4_moe"}) {  // the last is in f16
    for (const int bits : {0, 8}) {
      const auto large = steady_model(family, bits);
      const auto enlarge = [](std::vector<float>& gains, float factor) {
        for (float& gain : gains) gain *= factor;
      };
      large->spec.embedding_scale *= 1e5F;
      for (LayerWeights& w : large->layers) {
        enlarge(w.mixer_output_norm, 1e5F);
        enlarge(w.feed_forward_output_norm, 1e5F);
        enlarge(w.input.out_norm, 1e5F);
        enlarge(w.feed_forward_norm, 500);
        enlarge(w.experts.norm, 500);
      }
      const std::vector<Token> tokens = random_tokens(1, 30, large->spec.vocab);
      const auto runner = narrow->load(large, {});
      const Trace trace = trace_prompt(*runner, *runner, 1, large->spec.layer_count(), tokens);
      EXPECT_LT(logprob_difference(trace.logits, Truth(large, tokens).logits.back()), 0.04)
          << family << " at " << bits << " bits";
    }
  }
}

// Each layer that is enlarged has a last product that takes numbers far beyond f16.
TEST_F(Mlx, ConvolutionsAndSquaresSurviveAGpusTypes) {
  const auto narrow = make_mlx_backend({.narrow_on_cpu = true});
  for (const char* family : {"lfm2", "nemotron_h"}) {
    const auto large = steady_model(family);
    for (int layer = 0; layer < large->spec.layer_count(); ++layer) {
      const LayerSpec& spec = large->spec.layers[layer];
      LayerWeights& w = large->layers[layer];
      if (std::holds_alternative<ShortConvSpec>(spec.mixer)) {
        for (float& gain : w.mixer_norm) gain *= 500;
      } else if (!spec.has_mixer() && w.experts.each.empty()) {
        for (float& gain : w.feed_forward_norm) gain *= 500;
      }
    }
    const std::vector<Token> tokens = random_tokens(1, 30, large->spec.vocab);
    const auto runner = narrow->load(large, {});
    const Trace trace = trace_prompt(*runner, *runner, 1, large->spec.layer_count(), tokens);
    EXPECT_LT(logprob_difference(trace.logits, Truth(large, tokens).logits.back()), 0.04) << family;
  }
}

TEST_F(Mlx, AFedBackTokenGetsItsOwnLayerInputs) {
  const auto edge = family_model("gemma4_edge");
  const Range layers = {0, edge->spec.layer_count()};
  std::vector<Token> tokens = {5, 6, 7};
  const auto runner = backend->load(edge, {});
  runner->open(1, std::nullopt);
  runner->open(2, std::nullopt);
  const Sampling hot = {.temperature = 5, .seed = 1};
  runner->submit({layers, {{.seq = 1, .tokens = tokens, .outputs = 1, .sampling = hot}}});
  runner->submit(
      {layers,
       {{.seq = 2, .tokens = {8, 9}}, {.seq = 1, .start = 3, .outputs = 1, .want_logits = true}}});
  tokens.push_back(runner->collect().at(0).tokens.at(0));
  EXPECT_LT(logprob_difference(runner->collect().at(1).logits, Truth(edge, tokens).logits.back()),
            0.04);
}

TEST_F(Mlx, OfExpertsWithEqualScoresTheFirstAreChosen) {
  const auto tied = family_model("qwen3_moe");
  Matrix router = tied->layers[0].experts.router;
  const std::vector<std::byte> zeros(router.bytes());
  router.data = zeros.data();
  router.file = nullptr;
  for (LayerWeights& w : tied->layers) {
    if (!w.experts.each.empty()) w.experts.router = router;
  }
  const std::vector<Token> tokens = random_tokens(1, 50, tied->spec.vocab);
  const auto runner = backend->load(tied, {});
  const Trace trace = trace_prompt(*runner, *runner, 1, tied->spec.layer_count(), tokens);
  EXPECT_LT(logprob_difference(trace.logits, Truth(tied, tokens).logits.back()), 0.04);
}

TEST_F(Mlx, ANanScoreForAnyExpertIsAnError) {
  for (const char* family : {"gpt_oss", "glm4_moe_lite"}) {  // a softmax, and a sigmoid
    const auto spoilt = family_model(family);
    ExpertsWeights& w = spoilt->layers[1].experts;
    w.router_bias.resize(w.each.size());
    w.router_bias.back() = NAN;
    const auto runner = backend->load(spoilt, {});
    runner->open(1, std::nullopt);
    const Item item = {.seq = 1, .tokens = {1, 2}, .outputs = 1};
    EXPECT_THAT(run_item(*runner, {0, spoilt->spec.layer_count()}, item).error, HasSubstr("NaN"));
  }
}

TEST_F(Mlx, RefusesExpertsThatDifferInTheirEncodings) {
  const auto mixed = family_model("gpt_oss");
  Matrix& up = mixed->layers[1].experts.each.back().up;
  const auto rounded = make_quantiser(up, 8);
  up = Matrix::of(*rounded, up.rows, up.cols);
  EXPECT_THAT(error_of([&] { backend->load(mixed, {}); }), HasSubstr("experts of layer 1 differ"));
}

TEST_F(Mlx, RunnersOnSeveralThreadsWorkAtOnce) {
  const Truth truth(model, prompt);
  std::array<double, 3> differences = {1, 1, 1};
  std::vector<std::thread> threads;
  threads.reserve(differences.size());
  for (double& difference : differences) {
    threads.emplace_back([&, out = &difference] {
      const auto runner = make_mlx_backend()->load(model, {.step_tokens = 20});
      *out = logprob_difference(trace_prompt(*runner, *runner, 1, all.end, prompt).logits,
                                truth.logits.back());
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_THAT(differences, testing::Each(testing::Lt(1e-3)));
}

TEST_F(Mlx, PollingFeedsTeesInOrderOnTheCallersThread) {
  const auto runner = backend->load(model, {.step_tokens = 300});
  std::vector<int> layers;
  const auto tee = [&, caller = std::this_thread::get_id()](const KvSlab& slab) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    layers.push_back(slab.layer);
  };
  runner->open(1, std::nullopt);
  runner->submit({all, {{.seq = 1, .tokens = prompt, .tee = tee}}});
  runner->close(1);
  while (!runner->finished()) std::this_thread::yield();
  ASSERT_EQ(layers.size(), all.size());
  for (int layer = 0; layer < all.end; ++layer) EXPECT_EQ(layers[layer], layer);
  EXPECT_TRUE(runner->collect().at(0).ok());
}

TEST_F(Mlx, ARunnerMayGoWithStepsInFlight) {
  auto runner = backend->load(model, {.step_tokens = 300});
  runner->open(1, std::nullopt);
  runner->submit({all, {{.seq = 1, .tokens = prompt, .outputs = 1}}});
  runner->submit({all, {{.seq = 1, .start = 300, .outputs = 1}}});
  runner = backend->load(model, {});
  runner->open(1, std::nullopt);
  EXPECT_EQ(run_item(*runner, all, {.seq = 1, .tokens = {1}, .outputs = 1}).tokens.size(), 1);
}

TEST_F(Mlx, APrefixIsChargedForEvenBeyondTheBudget) {
  const std::size_t position_bytes = 2 * sizeof(float) * model->spec.kv_width(0) * all.size();
  const auto runner = backend->load(model, {.kv_bytes = 400 * position_bytes, .step_tokens = 300});
  runner->open(1, std::nullopt);
  ASSERT_TRUE(run_item(*runner, all, {.seq = 1, .tokens = prompt}).ok());
  runner->open(2, Prefix{1, 300});
  EXPECT_EQ(runner->free_kv_bytes(), 0);
  EXPECT_FALSE(runner->reserve(2, 301));
  runner->close(1);
  EXPECT_EQ(runner->free_kv_bytes(), 100 * position_bytes);
  EXPECT_TRUE(runner->reserve(2, 400));
}

TEST_F(Mlx, SamplesEachOfManyOutputsAsTheHostDoes) {
  const auto runner = backend->load(model, {});
  for (const Sampling rules :
       {Sampling{.repeat_penalty = 2}, Sampling{.temperature = 0.7F, .top_p = 0.9F, .seed = 1},
        Sampling{1.2F, 3, 20, 0.6F, 0.1F, 2}, Sampling{.temperature = 1e-3F, .seed = 3}}) {
    const Item item = {.seq = 1,
                       .tokens = {prompt.begin(), prompt.begin() + 100},
                       .outputs = 100,
                       .sampling = rules,
                       .want_logits = true};
    runner->open(1, std::nullopt);
    const ItemResult result = run_item(*runner, all, item);
    ASSERT_EQ(result.tokens.size(), 100);
    EXPECT_EQ(result.tokens, sample_on_host(item, item.tokens, result.logits).tokens);
    runner->close(1);
  }
}

}  // namespace
}  // namespace pd::test

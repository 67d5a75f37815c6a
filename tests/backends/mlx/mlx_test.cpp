// What is particular to mlx. The contract that it shares with other devices is in conformance/.

#include "backends/mlx/mlx.h"

#include <gtest/gtest.h>

#include <thread>

#include "device/compare.h"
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

// What sequences really hold, by MLX's own count.

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <mlx/memory.h>
#include <mlx/stream.h>

#include "backends/mlx/module/kv_cache.h"
#include "backends/mlx/module/mlx_thread.h"
#include "backends/mlx/module/runner.h"
#include "base/files.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::mlx {
namespace {

constexpr int kStepTokens = 128;

// Without its cache, MLX reuses no buffer that is larger than it was asked for.
class MlxMemory : public testing::Test {
 protected:
  ~MlxMemory() override { mx::set_cache_limit(cache_limit_); }

  static std::size_t active_bytes() {
    return MlxThread::instance().call([] {
      mx::synchronize();
      return mx::get_active_memory();
    });
  }

  // What one sequence takes after `length` tokens. The runner must have charged for as much, but
  // for the rounding of buffers to whole pages.
  static std::size_t held_after(const std::shared_ptr<Model>& model, int length) {
    constexpr std::size_t kRounding = 32 << 10;  // for a layer
    model->spec.context = length;
    const int layers = model->spec.layer_count();
    const auto runner = make_runner(model, {}, DType::kF32, std::size_t{1} << 30, kStepTokens);
    const std::size_t free = runner->free_kv_bytes();
    const std::size_t before = active_bytes();
    runner->open(1, std::nullopt);
    for (int start = 0; start < length; start += kStepTokens) {
      const auto tokens = test::random_tokens(start, kStepTokens, model->spec.vocab);
      EXPECT_TRUE(
          test::run_item(*runner, {0, layers}, {.seq = 1, .start = start, .tokens = tokens}).ok());
    }
    const std::size_t held = active_bytes() - before;
    EXPECT_LE(held, free - runner->free_kv_bytes() + layers * kRounding);
    return held;
  }

 private:
  std::size_t cache_limit_ = mx::set_cache_limit(0);
};

TEST_F(MlxMemory, WindowsGiveBackWhatHasLeftThem) {
  const auto model = test::family_model("gemma3");
  constexpr int kLength = 2048;
  const Retention sizes(model->spec, sizeof(float));
  const std::size_t limit = sizes.bytes({kLength}) + sizes.lag_bytes(kLength, 2 * KvCache::kGrowth);
  ASSERT_LT(limit, 0.6 * kLength * sizes.position_bytes());
  EXPECT_LE(held_after(model, kLength), limit);
}

// A copy would show in the peak. MLX's CPU build lets the host get only some 50 operations ahead,
// so there it is the short steps without outputs that would make one.
TEST_F(MlxMemory, KvIsWrittenInPlaceWithTwoStepsInFlight) {
  constexpr int kPast = 4096 + 1;
  constexpr int kSteps = 20;
  for (const auto& [layers, outputs] : {std::pair{1, 0}, {1, 1}, {3, 1}}) {
    const test::TempDir folder;
    write_file(folder.path() / "config.json",
               fmt::format(R"({{"model_type": "llama", "vocab_size": 64, "hidden_size": 2048,
                 "intermediate_size": 64, "num_hidden_layers": {}, "num_attention_heads": 8,
                 "head_dim": 64, "max_position_embeddings": 8192}})",
                           layers));
    const auto model = load_model(folder.path(), read_config(folder.path()), {.random = true});
    const auto runner = make_runner(model, {}, DType::kF32, std::size_t{1} << 30, kStepTokens);
    runner->open(1, std::nullopt);
    KvSlab slab = KvSlab::allocate(0, {0, kPast}, DType::kF32, model->spec.kv_width(0));
    std::fill_n(slab.data.get(), slab.bytes(), std::byte());
    for (; slab.layer < layers; ++slab.layer) ASSERT_TRUE(runner->import_kv(1, slab));
    const Item first = {.seq = 1, .start = kPast, .tokens = {1}, .outputs = 1};
    ASSERT_TRUE(test::run_item(*runner, {0, layers}, first).ok());

    const std::size_t before = active_bytes();
    mx::reset_peak_memory();
    for (int step = 1; step <= kSteps + 2; ++step) {
      if (step > 2) {
        ASSERT_TRUE(runner->collect().at(0).ok());
      }
      Item item = {.seq = 1, .start = kPast + step, .outputs = outputs};
      if (outputs == 0) item.tokens = {1};
      if (step <= kSteps) runner->submit({{0, layers}, {item}});
    }
    EXPECT_LT(mx::get_peak_memory() - before, slab.bytes() / 4)
        << layers << " layers, " << outputs << " outputs";
  }
}

TEST_F(MlxMemory, HybridsKeepOnlyOneStateOrTheLatents) {
  constexpr int kLength = 2 * KvCache::kGrowth;
  for (const char* family : {"lfm2", "qwen3_5", "nemotron_h", "glm4_moe_lite"}) {
    SCOPED_TRACE(family);
    const auto model = test::family_model(family);
    EXPECT_GE(held_after(model, kLength), Retention(model->spec, sizeof(float)).bytes({kLength}));
  }
}

}  // namespace
}  // namespace pd::mlx

// Weights that stay on the host. The first tests need no GPU.

#include "backends/cpu/host_products.h"
#include "backends/cuda/arrays.h"
#include "backends/cuda/host_weights.h"
#include "backends/cuda/on_gpu.h"
#include "backends/cuda/packing.h"
#include "device/compare.h"
#include "support/answers.h"
#include "support/models.h"
#include "support/quantised_models.h"
#include "support/support.h"

namespace pd::cuda {
namespace {

using test::Collected;
using CudaOffloading = test::OnGpu;

constexpr std::size_t kGib = std::size_t{1} << 30;

// Two matrices of uneven heights, as the host holds them and as the card wants them.
struct TwoMatrices {
  TwoMatrices(const Scheme& scheme, bool in_turn) : cols(2 * kPatchCols + scheme.block) {
    for (const int rows : {21, in_turn ? 21 : 10}) {
      coded.push_back(test::random_quantised(scheme, rows, cols, 1, coded.size()));
      matrices.push_back(Matrix::of(*coded.back(), rows, cols));
    }
    const Projection::Source source = {{{&matrices.front(), &matrices.back()}}, in_turn};
    host = cpu_products()(source.experts.front(), 1);
    recipe = recipe_for(source, describe(matrices[0], 48, DType::kF16), host->lanes());
    recipe.from = host->data_of(matrices[0]);

    wanted.resize(recipe.to.bytes());
    const auto decode = [&](int row, CodedRow& out) {
      const int which = in_turn ? row % 2 : row / matrices[0].rows;
      const int own = in_turn ? row / 2 : row % matrices[0].rows;
      if (which > 1 || own >= matrices[which].rows) return false;
      coded[which]->decode(own, out);
      return true;
    };
    ThreadPool pool(1);
    pack(recipe.to, {0, recipe.to.strips()}, decode, pool, wanted.data());
  }

  int cols;
  std::vector<std::unique_ptr<Quantised>> coded;
  std::vector<Matrix> matrices;
  std::unique_ptr<HostProducts> host;
  Repack recipe;
  std::vector<std::byte> wanted;
};

TEST(CudaRepacking, PanelsBecomeThePatchesThatTheHostWouldPack) {
  for (const Scheme& scheme : test::sample_schemes()) {
    for (const bool in_turn : {false, true}) {
      TwoMatrices two(scheme, in_turn);
      std::vector<std::byte> found(two.wanted.size(), std::byte{0xAB});
      two.recipe.out = found.data();
      const auto one_lane = with_packing(
          scheme, []<int kWidth, bool kWhole>() { return &repack_patch<kWidth, kWhole>; });
      for (int strip = 0; strip < two.recipe.to.strips(); ++strip) {
        for (int at = 0; at < 32 * two.recipe.to.patches_across(); ++at)
          one_lane(two.recipe, 0, strip, at / 32, at % 32);
      }
      EXPECT_TRUE(found == two.wanted) << test::describe(scheme) << (in_turn ? " in turn" : "");
    }
  }
}

TEST_F(CudaOffloading, TheKernelRepacksLikewise) {
  for (const Scheme& scheme : test::sample_schemes()) {
    TwoMatrices two(scheme, true);
    const auto panels =
        to_device(std::vector(two.recipe.from, two.recipe.from + two.recipe.from_step));
    const auto found = device_zeros(two.wanted.size());
    two.recipe.from = panels.get();
    two.recipe.out = found.get();
    repack({}, two.recipe, 1);
    EXPECT_TRUE(to_host(found, two.wanted.size()) == two.wanted) << test::describe(scheme);
  }
}

// A shape of bench/ in Q4_K, without any weights behind its matrices.
Model shaped(const std::string& name, const Quantised& coded) {
  Model model = {.spec = read_config(test::fixture("../bench/shapes/" + name)).spec};
  const int hidden = model.spec.hidden;
  const auto matrix = [&](int rows, int cols) { return Matrix::of(coded, rows, cols); };
  const auto mlp = [&](int width) {
    return MlpWeights{matrix(width, hidden), matrix(width, hidden), matrix(hidden, width)};
  };
  model.embedding = model.head = matrix(model.spec.vocab, hidden);
  for (const LayerSpec& layer : model.spec.layers) {
    LayerWeights& w = model.layers.emplace_back();
    w.attention = {.q = matrix(2 * hidden, hidden), .out = matrix(hidden, hidden)};
    if (const auto* dense = std::get_if<MlpSpec>(&layer.feed_forward)) w.mlp = mlp(dense->width);
    if (const auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward))
      w.experts.each.assign(experts->count, mlp(experts->each.width));
  }
  return model;
}

TEST(CudaPlacement, FillsTheCardAndNeverOverfillsIt) {
  const auto coded = test::random_quantised(grouped_scheme(4), 1, 256, 1, 0);
  for (const char* name : {"qwen3.5-27b", "qwen3.5-35b-a3b", "gemma3-12b"}) {
    const Model model = shaped(name, *coded);
    std::size_t on_host = SIZE_MAX;
    for (const std::size_t gib : {4, 6, 8, 12, 16, 24, 48}) {
      SCOPED_TRACE(fmt::format("{} in {} GiB", name, gib));
      const Offloading plan =
          plan_offloading(model, {.threads = 8}, {gib * kGib, 25e9}).value_or(Offloading());
      const std::size_t taken =
          plan.card_weight_bytes + plan.pool_bytes + plan.working_bytes + plan.kv_bytes;
      EXPECT_GT(plan.card_weight_bytes, 0);
      EXPECT_LE(taken, gib * kGib);
      EXPECT_LE(plan.host_weight_bytes, std::min<std::size_t>(on_host, 1.05 * model.bytes()));
      on_host = plan.host_weight_bytes;
      if (plan.any()) {
        EXPECT_GT(taken + kGib / 2, gib * kGib);
      }
    }
    EXPECT_EQ(on_host, 0);
    EXPECT_FALSE(plan_offloading(model, {}, {kGib, 25e9}));
  }
}

TEST(CudaPlacement, AMixtureGivesUpOnlyItsRoutedExperts) {
  const auto coded = test::random_quantised(grouped_scheme(4), 1, 256, 1, 0);
  const Model model = shaped("qwen3.5-35b-a3b", *coded);
  const auto plan = plan_offloading(model, {.threads = 8}, {8 * kGib, 25e9});
  EXPECT_EQ(plan.value_or(Offloading()).describe(model.spec),
            "the routed experts of 40 of 40 layers");
}

// A prompt that is streamed, twice, and two short ones that are not; in turn, and then at once.
std::vector<Collected> answers(const CudaOptions& options,
                               const std::shared_ptr<const Model>& model) {
  const auto backend = make_cuda_backend(options);
  Scheduler scheduler =
      test::scheduler_of(model->spec, {0}, {}, std::make_unique<Worker>("cuda,cpu", [&] {
                           return backend->load(model, {.threads = 3, .step_tokens = 64});
                         }));
  std::vector<Collected> all;
  std::vector<Scheduler::Events> running;
  for (const bool at_once : {false, true}) {
    for (const int length : {330, 10, 330, 10}) {
      running.push_back(
          scheduler.submit({.prompt = test::random_tokens(1, length, model->spec.vocab),
                            .max_tokens = 20,
                            .logprobs = 1,
                            .keep_kv = at_once}));
      if (!at_once) all.push_back(test::collect(running.back()));
    }
  }
  for (const auto& events : std::span(running).last(4)) all.push_back(test::collect(events));
  return all;
}

TEST_F(CudaOffloading, AnswersRightlyAndRepeatsWithOrWithoutPinnedMemory) {
  for (const auto& [family, bits] :
       {std::pair("qwen3", 8), {"gemma3", 0}, {"gpt_oss", 8}, {"qwen3_next", 8}}) {
    const auto model = test::steady_model(family, bits);
    for (const bool pins : {true, false}) {
      SCOPED_TRACE(fmt::format("{}, pinned: {}", family, pins));
      const auto all =
          answers({.host_products = cpu_products(), .pins = pins, .crowded = true}, model);
      for (std::size_t i = 0; i < all.size(); ++i) {
        ASSERT_EQ(all[i].outcome.error, "");
        std::vector<Token> text = test::random_tokens(1, i % 2 ? 10 : 330, model->spec.vocab);
        const std::size_t first = text.size() - 1;
        std::ranges::copy(all[i].ids(), std::back_inserter(text));
        if (i == 2 || i == 3) {
          EXPECT_EQ(all[i].tokens.back().logprob, all[i - 2].tokens.back().logprob) << i;
          continue;
        }
        const test::Truth truth(model, text);
        for (std::size_t at = 0; at < all[i].tokens.size(); ++at) {
          EXPECT_NEAR(all[i].tokens[at].logprob,
                      top_logprobs(truth.logits[first + at], 1)[0].logprob, bits > 0 ? 0.15 : 0.08)
              << i << " at " << at;
        }
      }
    }
  }
}

TEST_F(CudaOffloading, TheLimitHoldsAtTheLongestContext) {
  const auto model = test::family_model("llama2");
  const std::size_t limit = 64 * kGib - free_memory(64 * kGib) + kGib / 2;
  if (free_memory() < 64 * kGib) GTEST_SKIP() << "it needs a GPU with 64 GiB free";
  const auto runner = make_cuda_backend({.memory = limit})->load(model, {.context = INT_MAX});
  runner->open(1, std::nullopt);
  EXPECT_TRUE(runner->reserve(1, runner->capacity().context));
  EXPECT_GT(free_memory(limit), 0);
  EXPECT_LT(free_memory(limit), kGib * 3 / 8);
}

}  // namespace
}  // namespace pd::cuda

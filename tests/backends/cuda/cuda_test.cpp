// What the cuda device promises beyond the contract of Runner.

#include "backends/cuda/block_pool.h"
#include "backends/cuda/kernels/matrix.h"
#include "backends/cuda/on_gpu.h"
#include "backends/cuda/resources.h"
#include "device/compare.h"
#include "support/models.h"
#include "support/quantised_models.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::HasSubstr;
using Cuda = OnGpu;

// Requests of every length arrive one a step, and each runs for as many steps as `lifetime`.
// Returns every logit and token.
std::vector<float> serve(Runner& runner, const ModelSpec& spec, int requests, int lifetime) {
  std::vector<float> all;
  for (int now = 0; now < requests + lifetime - 1; ++now) {
    Step step = {{0, spec.layer_count()}};
    for (int seq = std::max(now - lifetime + 1, 0); seq <= std::min(now, requests - 1); ++seq) {
      Item& item = step.items.emplace_back(Item{.seq = static_cast<SeqId>(seq), .outputs = 1});
      item.sampling = {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .seed = item.seq};
      item.want_logits = true;
      if (seq == now) {
        runner.open(seq, std::nullopt);
        item.tokens = random_tokens(seq, 2 + 7 * seq, spec.vocab);
      }
      item.start = runner.length(seq);
    }
    runner.submit(std::move(step));
    for (const ItemResult& result : runner.collect()) {
      EXPECT_EQ(result.error, "");
      all.insert(all.end(), result.logits.begin(), result.logits.end());
      all.insert(all.end(), result.tokens.begin(), result.tokens.end());
    }
    if (now + 1 >= lifetime) runner.close(now + 1 - lifetime);
  }
  return all;
}

TEST_F(Cuda, RequestsJoinAndLeaveWithoutACaptureEach) {
  for (const char* family : {"llama2", "granitemoe"}) {
    int captures = 0;
    const auto model = family_model(family);
    const auto runner = make_cuda_backend({.on_capture = [&] { ++captures; }})->load(model, {});
    serve(*runner, model->spec, 30, 16);
    // The first prompt, and steps of up to 16, up to 8, and 1 sequence.
    EXPECT_EQ(captures, 4) << family;
  }
}

TEST_F(Cuda, ASeededRunRepeatsExactly) {
  for (const auto& model :
       {family_model("qwen3"), family_model("gemma4_moe"), steady_model("gpt_oss", 4),
        family_model("qwen3_5"), family_model("glm4_moe_lite"),
        quantised_model("whole_blocks", sample_schemes())}) {
    const auto run = [&] {
      return serve(*make_cuda_backend()->load(model, {}), model->spec, 12, 6);
    };
    EXPECT_TRUE(run() == run());
  }
}

// In f32, with every expert chosen, and with each mixer of a kind changed by `resize`.
template <class Kind, class Resize>
std::shared_ptr<const Model> resized(const std::string& family, const Resize& resize) {
  Config config = read_config(fixture("families/" + family));
  for (LayerSpec& layer : config.spec.layers) {
    if (auto* kind = std::get_if<Kind>(&layer.mixer)) resize(*kind);
    if (auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward))
      experts->chosen = experts->count;
  }
  return load_model({}, config, {.type = DType::kF32, .random = true});
}

// One step of many tiles, and then a token whose context is split over blocks.
TEST_F(Cuda, TheLargestMixersReadALongPrompt) {
  const auto widen = [](int key_dim) {
    return [key_dim](LinearAttentionSpec& spec) { spec.key_dim = key_dim; };
  };
  const auto widen_latent = [](LatentAttentionSpec& spec) {
    spec.heads = 35;
    spec.latent = 576 - spec.rope_dim;
  };
  for (const auto& model : {resized<LinearAttentionSpec>("qwen3_next", widen(128)),
                            resized<LinearAttentionSpec>("qwen3_5", widen(256)),
                            resized<LinearAttentionSpec>("granite_hybrid", widen(200)),
                            resized<LatentAttentionSpec>("glm4_moe_lite", widen_latent),
                            resized<AttentionSpec>("gemma4_moe", [](AttentionSpec&) {}),
                            resized<AttentionSpec>("gemma4_edge", [](AttentionSpec&) {})}) {
    std::vector<Token> prompt = random_tokens(1, 420, model->spec.vocab);
    std::fill_n(&prompt[100], 70, prompt[0]);  // equal keys are the delta rule's hardest case
    const Truth truth(model, prompt);
    const auto runner = make_cuda_backend()->load(model, {});
    const Disagreement found =
        compare(trace_prompt(*runner, *runner, 1, model->spec.layer_count(), prompt),
                {truth.kv_before(420), truth.logits.back()});
    EXPECT_LT(found.worst_kv(), 0.005) << model->spec.vocab;
    EXPECT_LT(found.logprob, 0.02) << model->spec.vocab;
  }
}

TEST_F(Cuda, FreedBlocksOfOneSizeServeAnother) {
  std::size_t free = 0;
  std::size_t total = 0;
  cuda::check(cudaMemGetInfo(&free, &total));
  if (free < std::size_t{40} << 30) GTEST_SKIP() << "it would crowd out other tests on this GPU";
  const std::size_t most = free / 10 * 6;
  cuda::BlockPool pool(0, nullptr, {});
  std::byte* first = pool.allocate(most);
  ASSERT_NE(first, nullptr);
  EXPECT_EQ(pool.allocate(most + 1), nullptr);
  pool.free(first, most);
  EXPECT_NE(pool.allocate(most + 1), nullptr);
}

TEST_F(Cuda, RunningOutOfMemoryIsOneClearLine) {
  const auto model = family_model("llama2");
  const auto huge = family_model("llama2");
  huge->head.rows = huge->head.cols = 1 << 20;
  huge->spec.tied_embeddings = false;
  EXPECT_THAT(error_of([&] { make_cuda_backend()->load(huge, {}); }),
              testing::ContainsRegex("needs .* of GPU memory, and .* is free"));
  EXPECT_THAT(error_of([] { cuda::device_zeros(std::size_t{1} << 42); }),
              HasSubstr("the GPU is out of memory"));
  serve(*make_cuda_backend()->load(model, {}), model->spec, 1, 2);
}

// Codes of 5 bits are widened to 6, and a block's factors are repeated for each 32 columns.
TEST(CudaWeights, StayPacked) {
  const auto bits_of = [](const Scheme& scheme) {
    return cuda::DeviceMatrix{nullptr, DType::kF16, 64, 1024, true, scheme}.bytes() * 8.0 / 65536;
  };
  EXPECT_EQ(bits_of(symmetric_scheme(4)), 4.5);
  EXPECT_EQ(bits_of(symmetric_scheme(8)), 8.5);
  EXPECT_EQ(bits_of(grouped_scheme(4)), 4.625);
  EXPECT_EQ(bits_of(grouped_scheme(6)), 6.625);
  EXPECT_EQ(bits_of(grouped_scheme(3)), 3.625);
  EXPECT_EQ(bits_of(grouped_scheme(2)), 2.625);
  EXPECT_EQ(bits_of(fp4_scheme(FactorType::kE4M3)), 4.625);
  EXPECT_EQ(bits_of(fp4_scheme(FactorType::kE8M0)), 4.375);
  EXPECT_EQ(bits_of(mxfp8_scheme()), 8.375);
  EXPECT_EQ(bits_of(fp8_scheme(128)), 9);
  EXPECT_EQ(bits_of(affine_scheme(4, 64, DType::kBF16)), 5);
}

}  // namespace
}  // namespace pd::test

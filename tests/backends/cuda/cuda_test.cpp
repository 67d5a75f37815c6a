// What the cuda device promises beyond the contract of Runner.

#include "backends/cuda/kernels/matrix.h"
#include "backends/cuda/on_gpu.h"
#include "backends/cuda/resources.h"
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
        quantised_model("whole_blocks", sample_schemes())}) {
    const auto run = [&] {
      return serve(*make_cuda_backend()->load(model, {}), model->spec, 12, 6);
    };
    EXPECT_TRUE(run() == run());
  }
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

// Codes are widened to 4, 6 or 8 bits, and a block's factors are repeated for each 32 columns.
TEST(CudaWeights, StayPacked) {
  const auto bits_of = [](const Scheme& scheme) {
    return cuda::DeviceMatrix{nullptr, DType::kF16, 64, 1024, true, scheme}.bytes() * 8.0 / 65536;
  };
  EXPECT_EQ(bits_of(symmetric_scheme(4)), 4.5);
  EXPECT_EQ(bits_of(symmetric_scheme(8)), 8.5);
  EXPECT_EQ(bits_of(grouped_scheme(4)), 4.625);
  EXPECT_EQ(bits_of(grouped_scheme(6)), 6.625);
  EXPECT_EQ(bits_of(grouped_scheme(3)), 4.625);
  EXPECT_EQ(bits_of(fp4_scheme(FactorType::kE4M3)), 4.625);
  EXPECT_EQ(bits_of(mxfp8_scheme()), 8.625);
  EXPECT_EQ(bits_of(fp8_scheme(128)), 9);
  EXPECT_EQ(bits_of(affine_scheme(4, 64, DType::kBF16)), 5);
}

}  // namespace
}  // namespace pd::test

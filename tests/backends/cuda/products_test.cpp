// Several tokens times a matrix against the host, with tiles of every size, whole and split.

#include "backends/cuda/kernels/products.h"

#include "backends/cuda/arrays.h"
#include "backends/cuda/kernels/tile_plan.h"

namespace pd::cuda {
namespace {

struct Scratch {
  explicit Scratch(const Gpu& gpu)
      : parts(SplitScratch::kPartsPerSm * static_cast<std::size_t>(gpu.multiprocessors)) {}

  SplitScratch get() const { return {sums.get(), arrivals.get()}; }

  std::size_t parts;
  DeviceArray<float> sums = device_zeros<float>(parts * SplitScratch::kPartSums);
  DeviceArray<unsigned> arrivals = device_zeros<unsigned>(parts * SplitScratch::kPartArrivals);
};

// Runs a product that stores f32, and returns its error.
double error_of(const Gpu& gpu, const Packed& packed, int tokens) {
  const DeviceMatrix& weight = packed.matrix;
  const auto x = narrowed(random_numbers(2, tokens * weight.cols, 4), weight.type);
  const std::vector<float> truth = product(packed.weights, widened(x, weight.type), weight.cols);
  const auto input = to_device(x);
  const auto out = device_zeros<float>(truth.size());
  const Scratch scratch(gpu);
  packed_product({nullptr, gpu}, {.weight = weight,
                                  .x = input.get(),
                                  .tokens = tokens,
                                  .out = out.get(),
                                  .width = weight.rows,
                                  .scratch = scratch.get()});
  return relative_error(to_host(out, truth.size()), truth);
}

// In bf16, the error is hardly more than that of rounding each weight once. An offset is rounded
// too, and so is its sum with the step's lower part. The floor is that of summing in fp32.
TEST_F(CudaKernels, SeveralTokensTimesEachEncoding) {
  for (const Scheme& scheme : test::sample_schemes()) {
    SCOPED_TRACE(test::describe(scheme));
    Packed packed(scheme, 19, 5 * 256 + scheme.block);
    const double rounding = relative_error(
        widened(narrowed(packed.weights, DType::kBF16), DType::kBF16), packed.weights);
    const double roundings = scheme.affine ? std::sqrt(3) : 1.25;
    for (const Gpu& gpu : both_gpus(1)) {
      for (const int tokens : {27, 128}) {
        packed.matrix.type = DType::kF16;
        EXPECT_LT(error_of(gpu, packed, tokens), roundings * 4e-4) << tokens;
        packed.matrix.type = DType::kBF16;
        EXPECT_LE(error_of(gpu, packed, tokens), roundings * rounding + 1e-5) << tokens;
      }
    }
  }
}

TEST_F(CudaKernels, AnyNumberOfTokensOnAnyNumberOfSms) {
  const Packed packed(symmetric_scheme(4), 280, 9 * 256 + 160);
  for (const int sms : {1, 5, 132}) {
    for (const Gpu& gpu : both_gpus(sms)) {
      for (const int tokens : {1, 16, 33, 64, 90, 290})
        EXPECT_LT(error_of(gpu, packed, tokens), 5e-4) << tokens << " tokens on " << sms;
    }
  }
}

TEST_F(CudaKernels, AProductIsAddedActivatedOrSpreadOut) {
  constexpr int kRows = 40;
  constexpr int kCols = 512;
  constexpr int kTokens = 75;
  const Packed packed(grouped_scheme(4), kRows, kCols);
  const auto plain = to_device(narrowed(packed.weights));
  const auto x = narrowed(random_numbers(2, kTokens * kCols, 4));
  const auto input = to_device(x);
  const std::vector<float> sums = product(packed.weights, widened(x), kCols);
  const std::vector<float> before = random_numbers(3, 2 * kTokens * kRows, 1);
  std::vector<float> added = before;
  std::vector<float> spread = before;
  std::vector<float> gated(sums.size() / 2, 1);
  std::vector<float> squared;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    added[i] += sums[i];
    spread[2 * i + 1] = sums[i];
    gated[i / 2] *= i % 2 == 0 ? sums[i] / (1 + std::exp(-sums[i])) : sums[i];
    squared.push_back(sums[i] > 0 ? sums[i] * sums[i] : 0);
  }

  for (const DeviceMatrix& weight :
       {packed.matrix,
        {reinterpret_cast<const std::byte*>(plain.get()), DType::kF16, kRows, kCols}}) {
    const auto run = [&](Product args, void* out) {
      args.x = input.get();
      args.tokens = kTokens;
      args.out = out;
      (weight.packed ? packed_product : plain_product)({nullptr, current_gpu()}, args);
    };
    const auto wide_error = [&](const Product& args, const std::vector<float>& truth) {
      const auto out = to_device(before);
      run(args, out.get());
      return relative_error(to_host(out, truth.size()), truth);
    };
    const auto activated_error = [&](Activation activation, const std::vector<float>& truth) {
      const auto out = device_zeros<std::uint16_t>(truth.size());
      run({.weight = weight, .width = kRows, .then = Then::kActivate, .activation = activation},
          out.get());
      return relative_error(widened(to_host(out, truth.size())), truth);
    };
    DeviceMatrix odd = weight;
    odd.first_out = 1;
    odd.out_step = 2;
    EXPECT_LT(wide_error({.weight = weight, .width = kRows, .then = Then::kAdd}, added), 5e-4);
    EXPECT_LT(wide_error({.weight = odd, .width = 2 * kRows}, spread), 5e-4);
    EXPECT_LT(activated_error(Activation::kSilu, gated), 1e-3);
    EXPECT_LT(activated_error(Activation::kSquaredRelu, squared), 1e-3);
  }
}

// As an H100, an A100 and an RTX 4090 are.
TEST(CudaTiles, FitTheCardAndTheScratch) {
  float sums = 0;
  for (const Gpu& gpu :
       {Gpu{132, 227 << 10, true, true}, Gpu{108, 163 << 10}, Gpu{128, 99 << 10}}) {
    for (const Scheme& scheme : test::sample_schemes()) {
      for (int i = 0; i < 200; ++i) {
        const auto up_to = [&](int which, int most) {
          return static_cast<int>(1 + random_bits(which, i) % most);
        };
        const TilePlan plan = plan_tiles(gpu, {.weight = {nullptr, DType::kF16, up_to(0, 40000),
                                                          256 * up_to(1, 80), true, scheme},
                                               .tokens = up_to(2, i % 2 == 0 ? 64 : 4096),
                                               .scratch = {&sums}});
        ASSERT_LE(plan.shared_bytes + 2048, gpu.block_shared_bytes);
        ASSERT_GE(plan.patch_slots, 1);
        ASSERT_GE(plan.span_slots, 2);
        ASSERT_LE(plan.jobs - plan.whole_tiles, SplitScratch::kPartsPerSm * gpu.multiprocessors);
        ASSERT_EQ(plan.whole_tiles + (plan.jobs - plan.whole_tiles) / plan.splits,
                  plan.groups * plan.row_tiles);
      }
    }
  }
}

}  // namespace
}  // namespace pd::cuda

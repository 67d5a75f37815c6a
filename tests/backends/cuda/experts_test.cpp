// The kernels of experts against the host, in every encoding and with groups of every size.

#include "backends/cuda/kernels/experts.h"

#include "backends/cuda/arrays.h"

namespace pd::cuda {
namespace {

constexpr int kRouted = 210;
constexpr int kExperts = 5;
constexpr int kChosen = 2;
constexpr int kVisits = kRouted * kChosen;
constexpr int kExpertRows = 144;

// Every token visits expert 3, one visits expert 0, and none visits expert 1.
std::vector<Choice> uneven_choices() {
  std::vector<Choice> choices;
  for (int token = 0; token < kRouted; ++token)
    choices.insert(choices.end(), {{token == 7 ? 0 : token % 5 == 0 ? 2 : 4, 0.75F}, {3, 0.25F}});
  return choices;
}

// `all` has the experts one below the other, and `weights` is what it stands for.
void check_experts(DeviceMatrix all, const std::vector<float>& weights, double tolerance) {
  all.rows = kExpertRows;
  all.expert_bytes = all.bytes();
  const std::vector<float> x = widened(narrowed(random_numbers(2, kRouted * all.cols, 4)));
  const std::vector<float> bias = random_numbers(3, kExperts * kExpertRows, 1);
  const std::vector<Choice> choices = uneven_choices();
  const std::vector<float> every = product(weights, x, all.cols);
  std::vector<float> truth;
  for (int visit = 0; visit < kVisits; ++visit) {
    for (int row = 0; row < kExpertRows; ++row) {
      const int at = choices[visit].expert * kExpertRows + row;
      truth.push_back(every[visit / kChosen * kExperts * kExpertRows + at] + bias[at]);
    }
  }

  const auto batch = to_device<Batch>({{.row_count = kRouted}});
  const auto chosen = to_device(choices);
  const auto biases = to_device(bias);
  const auto wide = to_device(x);
  const auto narrow = to_device(narrowed(x));
  const auto visits = device_zeros<int>(kVisits);
  const auto groups = device_zeros<VisitGroup>(kVisits);
  for (const int size : all.packed ? std::vector{kFewVisits, kPlainVisits, kManyVisits}
                                   : std::vector{kPlainVisits}) {
    const Groups sorted = {visits.get(), groups.get(), most_groups(kExperts, kVisits, size), size};
    sort_visits({}, {batch.get(), kExperts, kChosen, chosen.get()}, sorted);
    for (const Gpu& gpu : both_gpus(3)) {
      const auto out = device_zeros<float>(truth.size());
      (all.packed ? packed_product : plain_product)(
          {nullptr, gpu},
          {.weight = all,
           .x = all.type == DType::kF32 ? static_cast<void*>(wide.get()) : narrow.get(),
           .out = out.get(),
           .width = kExpertRows,
           .bias = biases.get(),
           .groups = sorted,
           .visits_per_row = kChosen});
      EXPECT_LT(relative_error(to_host(out, truth.size()), truth), tolerance) << size;
    }
  }

  constexpr int kTokenStep = kChosen * kExpertRows;
  truth.resize(std::size_t{kFewTokens} * kTokenStep);
  const auto alone = device_zeros<float>(truth.size());
  Matvec args = {.x = wide.get(),
                 .out = alone.get(),
                 .bias = biases.get(),
                 .tokens = kFewTokens,
                 .x_step = all.cols,
                 .out_step = kTokenStep,
                 .chosen = {chosen.get(), kChosen, true, 0, kExpertRows, kExpertRows}};
  const Launch launch = {nullptr, current_gpu()};
  all.packed ? packed_matvec(launch, {&all, 1}, args) : plain_matvec(launch, all, args);
  EXPECT_LT(relative_error(to_host(alone, truth.size()), truth), tolerance);
  if (!all.packed) return;

  for (int i = 0; i < kFewTokens * kExpertRows; ++i) {
    const int at = i / kExpertRows * kTokenStep + i % kExpertRows;
    truth[at] += choices[0].weight * truth[at] + choices[1].weight * truth[at + kExpertRows];
  }
  args.then = Then::kAdd;
  args.chosen.summed = true;
  packed_matvec(launch, {&all, 1}, args);
  EXPECT_LT(relative_error(to_host(alone, truth.size()), truth), tolerance);
}

TEST_F(CudaKernels, TokensTimesPackedExperts) {
  for (const Scheme& scheme : test::sample_schemes()) {
    SCOPED_TRACE(test::describe(scheme));
    const Packed packed(scheme, kExperts * kExpertRows, 256 + scheme.block);
    check_experts(packed.matrix, packed.weights, 5e-4);
  }
}

TEST_F(CudaKernels, TokensTimesPlainExperts) {
  constexpr int kCols = 296;
  const auto narrow = narrowed(random_numbers(1, kExperts * kExpertRows * kCols, 1));
  const std::vector<float> weights = widened(narrow);
  const auto check_as = [&](const auto& memory, DType type) {
    check_experts({reinterpret_cast<const std::byte*>(memory.get()), type, 0, kCols}, weights,
                  1e-5);
  };
  check_as(to_device(narrow), DType::kF16);
  check_as(to_device(weights), DType::kF32);
}

// Scores in steps of a quarter have many ties.
TEST_F(CudaKernels, RoutesToTheBestAndOfEqualsToTheFirst) {
  for (const auto& [experts, chosen] : {std::pair{3, 3}, {128, 8}, {200, 40}, {1024, 10}}) {
    std::vector<float> logits = random_numbers(experts, round_up(experts, kPad), 5);
    for (float& logit : logits) logit = std::round(logit * 4) / 4;
    std::vector<int> best(experts);
    std::iota(best.begin(), best.end(), 0);
    std::ranges::stable_sort(best, std::greater(), [&](int expert) { return logits[expert]; });
    double total = 0;
    for (int k = 0; k < chosen; ++k) total += std::exp(logits[best[k]]);

    const auto scores = to_device(logits);
    const auto choices = device_zeros<Choice>(chosen);
    route({}, {nullptr, experts, chosen, choices.get()}, {scores.get()}, 1);
    const std::vector<Choice> found = to_host(choices, chosen);
    for (int k = 0; k < chosen; ++k) {
      EXPECT_EQ(found[k].expert, best[k]);
      EXPECT_NEAR(found[k].weight, std::exp(logits[best[k]]) / total, 1e-5);
    }
  }
}

TEST_F(CudaKernels, ANanScoreSpoilsTheWeightsButNotTheChoices) {
  const auto scores = to_device<float>({1, NAN, 3, NAN, 2, 0, 0, 0});
  const auto choices = to_device<Choice>({{-1}, {-1}, {-1}});
  route({}, {nullptr, 5, 3, choices.get()}, {scores.get()}, 1);
  for (const Choice& choice : to_host(choices, 3)) {
    EXPECT_TRUE(choice.expert >= 0 && choice.expert < 5);
    EXPECT_TRUE(std::isnan(choice.weight));
  }
}

}  // namespace
}  // namespace pd::cuda

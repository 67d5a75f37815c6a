// The kernels against the host, at sizes that the conformance suite's small models do not reach.
// With the other tests of CudaKernels, these cover every kernel that uses shared memory, and none
// needs cuBLASLt.

#include "backends/cuda/kernels/kernels.h"

#include <array>
#include <cmath>
#include <numeric>

#include "backends/cuda/arrays.h"
#include "backends/cuda/kernels/latent.h"
#include "support/q8_numbers.h"

namespace pd::cuda {
namespace {

std::vector<float> normed(std::vector<float> x, const std::vector<float>& gains) {
  const float scale =
      std::sqrt(static_cast<float>(x.size()) / product(x, x, static_cast<int>(x.size()))[0]);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] *= scale * gains[i];
  return x;
}

int qkv_width(const Heads& shape) { return (shape.heads + 2) * shape.dim; }

// [heads][dim] for the row at `position`, with one KV head and no RoPE.
std::vector<float> attended(const Heads& shape, const std::vector<float>& qkv, int position,
                            int window) {
  const auto head_at = [&](int row, int head) {
    return &qkv[row * qkv_width(shape) + head * shape.dim];
  };
  std::vector<float> out;
  for (int head = 0; head < shape.heads; ++head) {
    const float* query = head_at(position, head);
    std::vector<double> sums(shape.dim);
    double total = 0;
    for (int row = window > 0 ? std::max(position + 1 - window, 0) : 0; row <= position; ++row) {
      const double score =
          std::inner_product(query, query + shape.dim, head_at(row, shape.heads), 0.0);
      const double weight = std::exp(score / std::sqrt(shape.dim));
      total += weight;
      for (int i = 0; i < shape.dim; ++i) sums[i] += weight * head_at(row, shape.heads + 1)[i];
    }
    for (const double sum : sums) out.push_back(static_cast<float>(sum / total));
  }
  return out;
}

// Pages of NaN, since a fresh one may hold anything.
struct Pages {
  Pages(int positions, std::size_t bytes) {
    std::vector<std::uintptr_t> addresses;
    for (int first = 0; first < positions; first += kPageTokens) {
      each.push_back(to_device(std::vector(bytes, std::byte{0xFF})));
      addresses.push_back(reinterpret_cast<std::uintptr_t>(each.back().get()));
    }
    table = to_device(addresses);
  }
  std::byte* const* get() const { return reinterpret_cast<std::byte* const*>(table.get()); }

  std::vector<DeviceArray<>> each;
  DeviceArray<std::uintptr_t> table;
};

// The widths take one, two and three slices, and then a second round.
TEST_F(CudaKernels, OneTokenTimesPlainWeights) {
  constexpr int kRows = 16;
  for (const int cols : {2048, 4000, 5632, 14336}) {
    const auto weights = narrowed(random_numbers(1, kRows * cols, 1));
    const std::vector<float> x = random_numbers(2, cols, 3);
    const std::vector<float> gains = random_numbers(3, cols, 2);
    const auto matrix = to_device(weights);
    const auto input = to_device(x);
    const auto norm = to_device(gains);
    const auto out = device_zeros<float>(kRows);
    const DeviceMatrix weight = {reinterpret_cast<const std::byte*>(matrix.get()), DType::kF16,
                                 kRows, cols};
    Matvec args = {.x = input.get(), .out = out.get()};
    plain_matvec({}, weight, args);
    EXPECT_LT(relative_error(to_host(out, kRows), product(widened(weights), x, cols)), 1e-5)
        << cols;

    args.norm = norm.get();
    args.norm_size = cols;
    plain_matvec({}, weight, args);
    EXPECT_LT(
        relative_error(to_host(out, kRows), product(widened(weights), normed(x, gains), cols)),
        1e-5)
        << cols;

    const auto alone = device_zeros<float>(cols);
    rms_norm({}, {input.get(), norm.get(), 0, cols, alone.get()}, 1);
    EXPECT_LT(relative_error(to_host(alone, cols), normed(x, gains)), 1e-5) << cols;
  }
}

// On a small GPU a block takes several strips; with little shared memory it has few slots.
TEST_F(CudaKernels, AFewTokensTimesPackedWeights) {
  const Gpu whole = current_gpu();
  for (const Scheme& scheme : test::sample_schemes()) {
    SCOPED_TRACE(test::describe(scheme));
    const Packed packed(scheme, 75, 17 * 256 + scheme.block);
    const int cols = packed.matrix.cols;
    for (const int tokens : {1, kQuadTokens - 1, kFewTokens + 1}) {
      std::vector<float> x = random_numbers(2, tokens * cols, 1e6F);
      x[300] *= 100;
      const std::vector<float> truth = product(packed.weights, x, cols);
      const auto input = to_device(x);
      const auto quads = device_zeros(quads_bytes(tokens, cols));
      for (const Gpu gpu :
           {whole, Gpu{1, whole.block_shared_bytes, whole.hopper}, Gpu{1, 99 << 10, whole.hopper},
            Gpu{2, 99 << 10, false}, whole.as_baseline()}) {
        const auto out = device_zeros<float>(truth.size());
        packed_matvec({nullptr, gpu}, {&packed.matrix, 1},
                      {.x = input.get(),
                       .out = out.get(),
                       .tokens = tokens,
                       .x_step = cols,
                       .out_step = 75,
                       .quads = quads.get()});
        EXPECT_LT(relative_error(to_host(out, truth.size()), truth), 3e-4);
      }
    }
  }
}

TEST_F(CudaKernels, PartsInDifferentEncodingsShareAKernelAndANorm) {
  constexpr int kCols = 768;
  const std::array parts = {Packed(grouped_scheme(4), 1100, kCols),
                            Packed(grouped_scheme(6), 40, kCols),
                            Packed(symmetric_scheme(8), 200, kCols)};
  std::vector<DeviceMatrix> matrices;
  std::vector<float> weights;
  for (const Packed& part : parts) {
    matrices.emplace_back(part.matrix).first_out = static_cast<int>(weights.size()) / kCols;
    weights.insert(weights.end(), part.weights.begin(), part.weights.end());
  }
  const std::vector<float> gains = random_numbers(9, kCols, 2);
  const auto norm = to_device(gains);
  const auto quads = device_zeros(quads_bytes(kFewTokens, kCols));
  std::vector<float> x;
  std::vector<float> truth;
  for (int tokens = 1; tokens <= kFewTokens; ++tokens) {
    const std::vector<float> more = random_numbers(tokens, kCols, static_cast<float>(tokens));
    std::ranges::copy(more, std::back_inserter(x));
    std::ranges::copy(product(weights, normed(more, gains), kCols), std::back_inserter(truth));
    const auto input = to_device(x);
    for (const int sms : {1, 7, 132}) {
      for (const Gpu& gpu : both_gpus(sms)) {
        const auto out = device_zeros<float>(truth.size());
        packed_matvec({nullptr, gpu}, matrices,
                      {.x = input.get(),
                       .norm = norm.get(),
                       .norm_size = kCols,
                       .out = out.get(),
                       .tokens = tokens,
                       .x_step = kCols,
                       .out_step = static_cast<int>(weights.size()) / kCols,
                       .quads = quads.get()});
        EXPECT_LT(relative_error(to_host(out, truth.size()), truth), 1e-4)
            << tokens << " on " << sms;
      }
    }
  }
}

TEST_F(CudaKernels, ANanOrInfiniteInputReachesEveryResult) {
  const Packed packed(grouped_scheme(6), 16, 512);
  const auto quads = device_zeros(quads_bytes(2, 512));
  for (const float bad : {NAN, INFINITY}) {
    std::vector<float> x = random_numbers(2, 2 * 512, 1);
    x[77] = bad;
    const auto input = to_device(x);
    for (const int tokens : {1, 2}) {
      const auto out = device_zeros<float>(2 * 16);
      packed_matvec({nullptr, current_gpu()}, {&packed.matrix, 1},
                    {.x = input.get(),
                     .out = out.get(),
                     .tokens = tokens,
                     .x_step = 512,
                     .out_step = 16,
                     .quads = quads.get()});
      const std::vector<float> results = to_host(out, 2 * 16);
      for (int i = 0; i < 2 * 16; ++i) EXPECT_EQ(std::isnan(results[i]), i < 16) << i;
    }
  }
}

// Tokens are read as part of a run, and the last then alone, by one block and by several.
void attend_to_a_long_context(bool coded) {
  constexpr int kTokens = 1300;
  constexpr int kLast = kTokens - 1;
  constexpr int kMostSplits = 20;
  for (auto [shape, window] : {std::pair{Heads{3, 1, 48}, 0},
                               {{2, 1, 64}, 100},
                               {{1, 1, 128}, 0},
                               {{2, 1, 256}, 0},
                               {{3, 1, 200}, 700},
                               {{5, 1, 360}, 0},
                               {{1, 1, 512}, 0}}) {
    SCOPED_TRACE(shape.dim);
    shape.coded = coded;
    std::vector<float> qkv = random_numbers(1, kTokens * qkv_width(shape), 4);
    // One key outgrows those before it, for some queries.
    for (int i = 0; i < shape.dim; ++i)
      qkv[1000 * qkv_width(shape) + shape.heads * shape.dim + i] *= 8;
    qkv = widened(narrowed(qkv));
    const auto raw = to_device(qkv);
    if (coded) {
      const std::vector<float> rounded = test::rounded_to_q8(qkv, shape.dim);
      for (int i = 0; i < std::ssize(qkv); ++i) {
        if (i % qkv_width(shape) >= shape.heads * shape.dim) qkv[i] = rounded[i];
      }
    }

    const Pages pages(kTokens, shape.part_bytes());
    std::vector<Tile> tiles;
    for (int row = 0; row < kTokens; row += kPageTokens)
      tiles.push_back({row, std::min(kTileTokens, kTokens - row)});
    const int tile_count = static_cast<int>(tiles.size());
    std::vector<Row> rows(kTokens, {.pages = pages.get()});
    for (int i = 0; i < kTokens; ++i) rows[i].position = i;

    const auto all_rows = to_device(rows);
    const auto all_tiles = to_device(tiles);
    const auto run =
        to_device<Batch>({{kTokens, 0, tile_count, 0, all_rows.get(), all_tiles.get()}});
    const auto queries = device_zeros<std::uint16_t>(kTokens * shape.heads * Heads::kMaxDim);
    const auto partials =
        device_zeros<float>(kRunRows * kMostSplits * 2 * kBlockHeads * (Heads::kMaxDim + 2));
    const auto arrivals = device_zeros<unsigned>(kRunRows * shape.head_blocks());
    Attention args = {.batch = run.get(),
                      .heads = shape,
                      .window = window,
                      .scale = 1 / std::sqrt(static_cast<float>(shape.dim)),
                      .projected = raw.get(),
                      .width = qkv_width(shape),
                      .values_at = (shape.heads + 1) * shape.dim,
                      .queries = queries.get(),
                      .partials = partials.get(),
                      .arrivals = arrivals.get()};
    for (const Gpu& gpu : both_gpus(1)) {
      const auto out = device_zeros<float>(kTokens * shape.q_width());
      args.out = out.get();
      attend_tiles({nullptr, gpu}, args, kTokens, tile_count, false);
      const std::vector<float> found = to_host(out, kTokens * shape.q_width());
      for (int row = kLast; row >= 0; row -= 43) {
        const float* first = &found[row * shape.q_width()];
        EXPECT_LT(
            relative_error({first, first + shape.q_width()}, attended(shape, qkv, row, window)),
            2e-3)
            << row;
      }
    }

    for (const int count : {1, 3, kRunRows}) {
      const int first = kTokens - count;
      const auto runs = to_device<Tile>({{0, count, count}});
      const auto last = to_device<Batch>({{.row_count = count,
                                           .single_count = count,
                                           .rows = all_rows.get() + first,
                                           .run_count = 1,
                                           .runs = runs.get()}});
      args.batch = last.get();
      args.projected = raw.get() + first * qkv_width(shape);
      std::vector<float> truth;
      for (int row = first; row < kTokens; ++row)
        std::ranges::copy(attended(shape, qkv, row, window), std::back_inserter(truth));
      for (const int splits : {1, 2, 4, kMostSplits}) {
        const auto out = device_zeros<float>(truth.size());
        args.out = out.get();
        // On few SMs, a block takes as many rows as it can.
        attend_singles({nullptr, {splits == 4 ? 1 : 64}}, args, {1, count}, splits);
        EXPECT_LT(relative_error(to_host(out, truth.size()), truth), 2e-3)
            << count << " rows, " << splits << " splits";
      }
    }
  }
}

TEST_F(CudaKernels, AttendsToALongContext) { attend_to_a_long_context(false); }

TEST_F(CudaKernels, AttendsToALongContextInQ8) { attend_to_a_long_context(true); }

// Through pages and back, for heads and for latent rows.
TEST_F(CudaKernels, RoundsToQ8AsTheHostDoes) {
  constexpr Range kTokens = {5, 140};
  constexpr std::size_t kOffset = 64;
  for (const auto& [heads, latent] : {std::pair{Heads{6, 3, 10, true}, false},
                                      {{2, 2, 128, true}, false},
                                      {{1, 1, 360, true}, false},
                                      {{1, 1, 34, true}, true},
                                      {{1, 1, 576, true}, true}}) {
    SCOPED_TRACE(heads.dim);
    const int rows = kTokens.size() * (latent ? 1 : 2 * heads.kv_heads);
    const std::vector<float> numbers = test::numbers_of_every_size(rows * heads.dim);
    // A slab has the first half of every latent row, and then the second.
    const auto as_slab = [&, is_latent = latent,
                          half = heads.dim / 2](const std::vector<float>& in_rows) {
      std::vector<float> slab = in_rows;
      for (int i = 0; is_latent && i < std::ssize(slab); ++i)
        slab[(i / half % 2 * rows + i / half / 2) * half + i % half] = in_rows[i];
      return slab;
    };
    const Pages pages(kTokens.end, 2 * kOffset + (latent ? coded_bytes(coded_pitch(heads.dim))
                                                         : heads.part_bytes()));
    const auto in = to_device(narrowed(as_slab(numbers)));
    const auto out = device_zeros<std::uint16_t>(numbers.size());
    for (std::uint16_t* slab : {in.get(), out.get()}) {
      (latent ? copy_latents : copy_kv)({}, {heads, kOffset, kTokens, pages.get(),
                                             reinterpret_cast<std::byte*>(slab), slab == in.get()});
    }
    EXPECT_EQ(test::count_unequal(widened(to_host(out, numbers.size())),
                                  as_slab(test::rounded_to_q8(numbers, heads.dim))),
              0);
  }
}

// Logits in steps of a sixteenth have many ties. Some rules leave few candidates, and some many.
TEST_F(CudaKernels, SamplesFromALargeVocabulary) {
  constexpr int kVocab = 50000;
  const std::vector<Sampling> all = {{.temperature = 0.8F, .top_k = 40, .top_p = 0.95F},
                                     {.temperature = 3, .top_k = 300},
                                     {.temperature = 3, .top_k = 5000, .top_p = 0.7F},
                                     {.temperature = 0.02F, .top_p = 0.99F},
                                     {.temperature = 2, .top_p = 0.3F, .min_p = 0.1F}};
  for (int seed = 0; seed < 20; ++seed) {
    std::vector<float> logits = random_numbers(seed, kVocab, 20);
    for (float& logit : logits) logit = seed % 2 ? std::round(logit * 16) / 16 : logit;
    Sampling rules = all[seed % all.size()];
    rules.seed = seed;

    const auto token = device_zeros<Token>(1);
    const auto rows = to_device<Row>({{}});
    const auto outputs = to_device<Output>({{.sampling = rules, .token = token.get()}});
    const auto batch = to_device<Batch>({{1, 1, 0, 1, rows.get(), nullptr, outputs.get()}});
    const auto input = to_device(logits);
    const auto scratch = device_zeros<float>(kVocab);
    sample({}, {batch.get(), input.get(), scratch.get(), kVocab}, 1);
    EXPECT_EQ(to_host(token, 1)[0], pd::sample(logits, rules, 1, {})) << "seed " << seed;
  }
}

}  // namespace
}  // namespace pd::cuda

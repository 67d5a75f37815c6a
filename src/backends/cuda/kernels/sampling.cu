// Sampling, a block for each row of logits. Nothing is sorted. A cheap bound usually leaves few
// enough candidates for each to have a thread, and to count those above it; if not, each filter is
// a lowest logit, found by bisection. The draw is a largest score.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 1024;

struct Best {
  float score = -INFINITY;
  Token token = 0;

  // A thread offers its tokens in rising order.
  __device__ void offer(float candidate, Token id) {
    if (candidate > score) *this = {candidate, id};
  }

  // The highest score in the block, with the lowest id among equals.
  __device__ Best in_block() const {
    using Key = unsigned long long;
    const Key key = block_reduce(Key{rank_of(score)} << 32 | ~static_cast<unsigned>(token), Key{0},
                                 [](Key a, Key b) { return max(a, b); });
    return {value_of(key >> 32), static_cast<Token>(~key)};
  }
};

// Calls visit(logit, token) for this thread's share.
template <class Visit>
__device__ void each_logit(const float* logits, int vocab, const Visit& visit) {
#pragma unroll 8
  for (int token = 4 * threadIdx.x; token < vocab; token += 4 * kThreads) {
    const float4 four = *reinterpret_cast<const float4*>(logits + token);
    visit(four.x, token);
    if (token + 1 < vocab) visit(four.y, token + 1);
    if (token + 2 < vocab) visit(four.z, token + 2);
    if (token + 3 < vocab) visit(four.w, token + 3);
  }
}

// The highest value for which `enough` holds, given that it holds for all lower ones.
template <class Enough>
__device__ float highest_where(const Enough& enough) {
  unsigned rank = 0;
  for (unsigned bit = 0x80000000; bit != 0; bit >>= 1) {
    if (enough(rank | bit)) rank |= bit;
  }
  return value_of(rank);
}

struct Candidate {
  float logit;
  Token token;
};

// A draw at a temperature, by the whole block.
struct Draw {
  const float* logits;
  int vocab;
  Sampling rules;
  float best;
  std::uint64_t key;

  __device__ bool limited() const { return rules.top_k > 0 && rules.top_k < vocab; }
  __device__ float weight(float logit) const { return expf((logit - best) / rules.temperature); }

  // `my_best` is the best of this thread's share.
  __device__ Token run(float my_best, float* scratch) const {
    float lowest = -INFINITY;
    if (limited() || rules.top_p < 1) {
      __shared__ Candidate candidates[kThreads];
      const float bound = cheap_bound(my_best);
      float dropped = 0;
      const int count = list_from(bound, candidates, dropped);
      if (count <= kThreads) return among(candidates, count, dropped);
      lowest = lowest_kept(bound, dropped, scratch);
    }
    Best winner;
    each_logit(logits, vocab, [&](float logit, Token token) {
      if (logit >= lowest) enter(logit, token, winner);
    });
    return winner.in_block().token;
  }

  __device__ void enter(float logit, Token token, Best& winner) const {
    if (logit < best + rules.temperature * logf(rules.min_p)) return;
    winner.offer((logit - best) / rules.temperature - logf(-logf(random_unit(key, token))), token);
  }

  // The k best threads hold at least k tokens; and tokens lighter than (1 - top_p) / vocab cannot
  // reach 1 - top_p together.
  __device__ float cheap_bound(float my_best) const {
    if (!limited()) return best + rules.temperature * logf((1 - rules.top_p) / vocab);
    if (rules.top_k > kThreads) return -INFINITY;
    return highest_where([&](unsigned rank) {
      return __syncthreads_count(rank_of(my_best) >= rank) >= rules.top_k;
    });
  }

  // Counts the allowed tokens from `bound` up, and lists as many as fit, in no fixed order.
  // `dropped` gets the weight of the rest, where top-p is a share of that too.
  __device__ int list_from(float bound, Candidate* candidates, float& dropped) const {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    each_logit(logits, vocab, [&](float logit, Token token) {
      if (logit >= bound && logit > -INFINITY) {
        if (const int at = atomicAdd(&count, 1); at < kThreads) candidates[at] = {logit, token};
      } else if (!limited()) {
        dropped += weight(logit);
      }
    });
    dropped = block_sum(dropped);
    return count;
  }

  __device__ Token among(const Candidate* candidates, int count, float dropped) const {
    // Weights are whole numbers here, so that the order of the list does not change their sums.
    using Mass = unsigned long long;
    constexpr float kWhole = 0x1p40F;
    __shared__ Mass masses[kThreads];
    const bool real = threadIdx.x < count;
    const Candidate mine = real ? candidates[threadIdx.x] : Candidate{-INFINITY, 0};
    const Mass my_mass = masses[threadIdx.x] = weight(mine.logit) * kWhole;
    __syncthreads();
    int above = 0;
    Mass mass_above = 0;
    for (int i = 0; real && i < count; ++i) {
      const bool higher = candidates[i].logit > mine.logit;
      above += higher;
      mass_above += higher ? masses[i] : 0;
    }
    const bool in_top_k = real && (!limited() || above < rules.top_k);
    const Mass total =
        block_reduce(in_top_k ? my_mass : 0, Mass{0}, [](Mass a, Mass b) { return a + b; });
    const bool in_top_p = above == 0 || rules.top_p >= 1 ||
                          mass_above < rules.top_p * (total + double{dropped} * kWhole);
    Best winner;
    if (in_top_k && in_top_p) enter(mine.logit, mine.token, winner);
    return winner.in_block().token;
  }

  // The lowest logit that passes top-k and top-p, however many are above `bound`.
  __device__ float lowest_kept(float bound, float dropped, float* scratch) const {
    // Each thread lists its own candidates, in the places of its own logits.
    const auto slot = [&](int i) -> float& {
      return scratch[(i / 4 * kThreads + threadIdx.x) * 4 + i % 4];
    };
    int count = 0;
    each_logit(logits, vocab, [&](float logit, Token /*token*/) {
      if (logit >= bound) slot(count++) = logit;
    });
    const auto sum_from = [&](unsigned rank, const auto& term) {
      float sum = 0;
      for (int i = 0; i < count; ++i) sum += rank_of(slot(i)) >= rank ? term(slot(i)) : 0;
      return block_sum(sum);
    };
    const auto mass_from = [&](unsigned rank) {
      return sum_from(rank, [&](float logit) { return weight(logit); });
    };

    float lowest = bound;
    if (limited()) {
      lowest = highest_where(
          [&](unsigned rank) { return sum_from(rank, [](float) { return 1.0F; }) >= rules.top_k; });
    }
    if (rules.top_p >= 1) return lowest;
    const float wanted = rules.top_p * (mass_from(rank_of(lowest)) + dropped);
    return fmaxf(lowest, highest_where([&](unsigned rank) {
                   return rank <= rank_of(best) && mass_from(rank) >= wanted;
                 }));
  }
};

// A token may have been seen many times, so the results wait in `scratch` until all have read.
__device__ void penalise(float* logits, float* scratch, const Output& output, const Row& row) {
  const auto seen = [&](int i) { return i < row.position ? output.seen[i] : row.token; };
  __syncthreads();
  for (int i = threadIdx.x; i <= row.position; i += kThreads) {
    scratch[seen(i)] = penalised(logits[seen(i)], output.sampling.repeat_penalty);
  }
  __syncthreads();
  for (int i = threadIdx.x; i <= row.position; i += kThreads) logits[seen(i)] = scratch[seen(i)];
  __syncthreads();
}

__device__ void edit(float* logits, int vocab, const Output& output) {
  __syncthreads();
  for (int i = threadIdx.x; i < output.bias_count; i += kThreads)
    logits[output.biases[i].id] += output.biases[i].amount;
  __syncthreads();
  for (int token = threadIdx.x; output.allowed && token < vocab; token += kThreads) {
    if ((output.allowed[token / 32] >> token % 32 & 1) == 0) logits[token] = -INFINITY;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) sample_kernel(const Sample args) {
  if (blockIdx.x >= args.batch->output_count) return;
  const Output output = args.batch->outputs[blockIdx.x];
  const Row row = args.batch->rows[output.row];
  const Sampling& rules = output.sampling;
  const std::size_t offset = std::size_t{blockIdx.x} * round_up(args.vocab, +kPad);
  float* logits = args.logits + offset;
  wait_for_previous();

  if (output.logits) {
    for (int i = threadIdx.x; i < args.vocab; i += kThreads) output.logits[i] = logits[i];
  }

  Best mine;
  bool finite = true;
  each_logit(logits, args.vocab, [&](float logit, Token token) {
    finite &= isfinite(logit);
    mine.offer(logit, token);
  });
  const bool edited = output.bias_count > 0 || output.allowed;
  if (rules.repeat_penalty != 1) penalise(logits, args.scratch + offset, output, row);
  if (edited) edit(logits, args.vocab, output);
  if (rules.repeat_penalty != 1 || edited) {
    mine = {};
    each_logit(logits, args.vocab, [&](float logit, Token token) { mine.offer(logit, token); });
  }
  const Best best = mine.in_block();
  Token choice = __syncthreads_and(finite && isfinite(best.score)) ? best.token : kNoToken;

  if (choice != kNoToken && rules.temperature > 0) {
    const Draw draw = {logits, args.vocab, rules, best.score,
                       draw_key(rules.seed, row.position + 1)};
    choice = draw.run(mine.score, args.scratch + offset);
  }
  if (threadIdx.x != 0) return;
  *output.token = choice;
  if (output.keep) *output.keep = choice;
}

}  // namespace

void sample(const Launch& launch, const Sample& args, int outputs) {
  share_sms(launch, sample_kernel);
  start(launch, sample_kernel, outputs, kThreads, 0, args);
}

}  // namespace pd::cuda

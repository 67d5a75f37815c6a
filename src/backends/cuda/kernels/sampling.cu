// Sampling, a block for each row of logits. Nothing is sorted: each filter is a lowest logit,
// found by bisection, and the draw is a largest score.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 1024;

// Integers that are in the same order as the floats.
__device__ inline unsigned rank_of(float value) {
  const unsigned bits = __float_as_uint(value + 0.0F);  // -0 is 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float value_of(unsigned rank) {
  return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFF : ~rank);
}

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

// The lowest logit that passes top-k and top-p. `my_best` is the best of this thread's share.
__device__ float lowest_kept(const float* logits, float* scratch, int vocab, const Sampling& rules,
                             float best, float my_best) {
  const bool limited = rules.top_k > 0 && rules.top_k < vocab;
  if (!limited && rules.top_p >= 1) return -INFINITY;
  const auto weight = [&](float logit) { return expf((logit - best) / rules.temperature); };

  // First a cheap bound that leaves few candidates. The k best threads hold at least k tokens; and
  // tokens lighter than (1 - top_p) / vocab cannot reach 1 - top_p together.
  float lowest = -INFINITY;
  if (!limited) {
    lowest = best + rules.temperature * logf((1 - rules.top_p) / vocab);
  } else if (rules.top_k <= kThreads) {
    lowest = highest_where([&](unsigned rank) {
      return __syncthreads_count(rank_of(my_best) >= rank) >= rules.top_k;
    });
  }
  // Each thread lists its own candidates, in the places of its own logits.
  const auto slot = [&](int i) -> float& {
    return scratch[(i / 4 * kThreads + threadIdx.x) * 4 + i % 4];
  };
  int count = 0;
  float dropped = 0;
  each_logit(logits, vocab, [&](float logit, Token /*token*/) {
    if (logit >= lowest) {
      slot(count++) = logit;
    } else if (!limited) {
      dropped += weight(logit);
    }
  });
  const auto sum_from = [&](unsigned rank, const auto& term) {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += rank_of(slot(i)) >= rank ? term(slot(i)) : 0;
    return block_sum(sum);
  };

  if (limited) {
    lowest = highest_where(
        [&](unsigned rank) { return sum_from(rank, [](float) { return 1.0F; }) >= rules.top_k; });
  }
  if (rules.top_p < 1) {
    const float wanted = rules.top_p * (sum_from(rank_of(lowest), weight) + block_sum(dropped));
    const float by_mass = highest_where(
        [&](unsigned rank) { return rank <= rank_of(best) && sum_from(rank, weight) >= wanted; });
    lowest = fmaxf(lowest, by_mass);
  }
  return lowest;
}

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
  if (rules.repeat_penalty != 1) penalise(logits, args.scratch + offset, output, row);

  Best mine;
  bool finite = true;
  each_logit(logits, args.vocab, [&](float logit, Token token) {
    finite &= isfinite(logit);
    mine.offer(logit, token);
  });
  const Best best = mine.in_block();
  Token choice = __syncthreads_and(finite) ? best.token : kNoToken;

  if (choice != kNoToken && rules.temperature > 0) {
    const float lowest =
        fmaxf(lowest_kept(logits, args.scratch + offset, args.vocab, rules, best.score, mine.score),
              best.score + rules.temperature * logf(rules.min_p));
    const std::uint64_t key = draw_key(rules.seed, row.position + 1);
    Best draw;
    each_logit(logits, args.vocab, [&](float logit, Token token) {
      if (logit < lowest) return;
      draw.offer((logit - best.score) / rules.temperature - logf(-logf(random_unit(key, token))),
                 token);
    });
    choice = draw.in_block().token;
  }
  if (threadIdx.x != 0) return;
  *output.token = choice;
  if (output.keep) *output.keep = choice;
}

}  // namespace

void sample(const Launch& launch, const Sample& args, int outputs) {
  share_sms(sample_kernel);
  start(launch, sample_kernel, outputs, kThreads, 0, args);
}

}  // namespace pd::cuda

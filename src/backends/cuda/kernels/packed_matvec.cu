// One token times packed weights. A block takes a few strips, and its warps share out the columns:
// each has its patches on their way into shared memory before the input even exists.
//
// The codes go into integer tensor-core products as they are. The input joins them in 16-bit fixed
// point, scaled for each 256 columns, as an upper and a lower byte. The product's eight columns
// are those two bytes for four groups, each zero outside its group, so that a whole patch is summed
// before any factor is applied. FP8 codes are no whole numbers, and are multiplied as floats.

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/kernels/coded_patch.cuh"
#include "backends/cuda/kernels/matvec.cuh"

namespace pd::cuda {
namespace {

// Blocks are small enough for an SM to hold those of the next kernel too, with their patches.
constexpr int kWarpsPerSm = 28;  // which bounds the registers
constexpr int kBlocksPerSm = 2;  // of one kernel, unless they would need more than kMaxStrips
constexpr int kMaxWarps = 16;
constexpr int kMaxStrips = 3;
constexpr int kMaxSharedBytes = 112 << 10;

struct Plan {
  int strips = 1;  // for each block
  int held = 1;    // how many patches of each strip a warp has room for
  bool bulk = false;
  int patch_bytes = 0;
};

// Brings one warp's patches into shared memory: by Hopper's copy engine, or else with its lanes.
class Copier {
 public:
  __device__ Copier(bool bulk, std::uint64_t* barrier)
      : bulk_(bulk), barrier_(__cvta_generic_to_shared(barrier)) {
    // Each is used once, so it should not push the input or the KV out of the cache.
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first_));
#if __CUDA_ARCH__ >= 900
    if (bulk_ && threadIdx.x % 32 == 0) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier_) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
#endif
  }

  __device__ void start(std::byte* to, const std::byte* from, int bytes) const {
    const unsigned address = __cvta_generic_to_shared(to);
#if __CUDA_ARCH__ >= 900
    if (bulk_) {
      if (threadIdx.x % 32 != 0) return;
      asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier_), "r"(bytes)
                   : "memory");
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
          "[%0], [%1], %2, [%3], %4;" ::"r"(address),
          "l"(from), "r"(bytes), "r"(barrier_), "l"(evict_first_)
          : "memory");
      return;
    }
#endif
#pragma unroll 1
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address + at), "l"(from + at)
                   : "memory");
    }
  }

  // Ends a round of copies.
  __device__ void commit() const {
#if __CUDA_ARCH__ >= 900
    if (bulk_ && threadIdx.x % 32 == 0) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier_) : "memory");
    }
#endif
    __pipeline_commit();
    __syncwarp();
  }

  __device__ void wait() {
#if __CUDA_ARCH__ >= 900
    for (int done = !bulk_; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(barrier_), "r"(round_ % 2)
          : "memory");
    }
#endif
    ++round_;
    __pipeline_wait_prior(0);
    __syncwarp();
  }

 private:
  bool bulk_;
  unsigned barrier_;
  unsigned round_ = 0;
  std::uint64_t evict_first_ = 0;
};

// c[16][8] += a[16][32] * b[32][8], from signed bytes. The lanes are as for f16, with four numbers
// to a word.
__device__ inline void mma_bytes(int (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                                 unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// 256 numbers of the input, of which each lane brings eight.
template <bool kHalfSums>
class FixedPoint {
 public:
  __device__ explicit FixedPoint(const Chunk<float>& x) {
    constexpr float kSteps = 32000;
    float sum = 0;
    float peak = 1e-30F;
#pragma unroll
    for (const float value : x.at) {
      sum += value;
      peak = fmaxf(peak, fabsf(value));
    }
    // A NaN has the largest bits of all, and so reaches every result.
    peak = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(peak + sum * 0)));
    unit_ = peak * (1 / kSteps);
    const float scale = __fdividef(kSteps, peak);

    const bool odd = threadIdx.x & 4;
    const float of_half = sum + __shfl_xor_sync(kAllLanes, sum, 1);
    sum = of_half + __shfl_xor_sync(kAllLanes, of_half, 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // The sum rounds to a whole number, and its 128 makes the lower byte a signed one.
      const auto bits = [&](int at) {
        return __float_as_uint(fmaf(x.at[4 * i + at], scale, 0x1.8p23F + 128));
      };
      const unsigned first = __byte_perm(bits(0), bits(1), 0x5140);
      const unsigned second = __byte_perm(bits(2), bits(3), 0x5140);
      const unsigned lower = __byte_perm(first, second, 0x5410) ^ 0x80808080;
      const unsigned upper = __byte_perm(first, second, 0x7632);
      const unsigned traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 4);
      bytes_[0][i] = odd ? traded : upper;
      bytes_[1][i] = odd ? lower : traded;
      sums_[i] = __shfl_sync(kAllLanes, sum, (threadIdx.x % 4 * 2 + i) * 4);
      if constexpr (kHalfSums) {
        second_sums_[i] = __shfl_sync(kAllLanes, of_half, (threadIdx.x % 4 * 2 + i) * 4 + 2);
      }
    }
  }

  // The lane's two groups of rows g and g + 8.
  template <int kHalves, int kWidth>
  __device__ float2 times(PatchType<Patch<kWidth>>, const std::byte* patch,
                          const Scheme& scheme) const {
    int dots[kHalves][2][4] = {};
    multiply(Codes<kWidth>(patch), dots);
    const Factors<kWidth> factors(patch, scheme);
    return weigh(
        dots, [&](int half, int i, int r) { return (half ? factors.offset : factors.step)[i][r]; },
        [&](int i, int r, float sum) {
          return kHalves == 1 ? fmaf(factors.offset[i][r], sums_[i], sum) : sum;
        });
  }

  template <int kHalves, Packing kPacking>
  __device__ float2 times(PatchType<TablePatch<kPacking>>, const std::byte* patch,
                          const Scheme& scheme) const {
    int dots[kHalves][2][4] = {};
    multiply(TableCodes<kPacking>(patch, scheme), dots);
    const CodedFactors<kPacking> factors(patch, scheme);
    return weigh(
        dots, [&](int half, int i, int r) { return factors.step[half][i][r]; },
        [&](int i, int r, float sum) {
          if constexpr (kHalfSums) {
            sum += factors.min[0][i][r] * (sums_[i] - second_sums_[i]) +
                   factors.min[1][i][r] * second_sums_[i];
          }
          return sum;
        });
  }

 private:
  // For group i and row r, `step` gives a half's factor, and `add_mins` adds the offsets' share.
  template <int kHalves, class Step, class AddMins>
  __device__ float2 weigh(const int (&dots)[kHalves][2][4], const Step& step,
                          const AddMins& add_mins) const {
    const auto of_row = [&](int r) {
      float scaled = 0;
      float shifted = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto dot = [&](int h) { return dots[h][i][2 * r] * 256 + dots[h][i][2 * r + 1]; };
        if constexpr (kHalves == 2) {
          scaled += step(0, i, r) * (dot(0) - dot(1)) + step(1, i, r) * dot(1);
        } else {
          scaled += step(0, i, r) * dot(0);
        }
        shifted = add_mins(i, r, shifted);
      }
      return scaled * unit_ + shifted;
    };
    return {of_row(0), of_row(1)};
  }

  // The products of whole groups, and then of their second halves.
  template <class AnyCodes, int kHalves>
  __device__ void multiply(const AnyCodes& codes, int (&dots)[kHalves][2][4]) const {
#pragma unroll
    for (int j = 0; j < kPatchGroups; ++j) {
      const bool mine = threadIdx.x % 32 / 8 == j / 2;
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        const auto a = [&](int quarter) {
          return threadIdx.x % 4 / 2 >= h ? codes(j, quarter) : 0;
        };
        mma_bytes(dots[h][j % 2], a(0), a(1), a(2), a(3), mine ? bytes_[j % 2][0] : 0,
                  mine ? bytes_[j % 2][1] : 0);
      }
    }
  }

  unsigned bytes_[2][2];  // of groups g & ~1 and g | 1: the upper bytes if g is even, or the lower
  float sums_[2];         // of groups 2t and 2t + 1
  float second_sums_[2];  // of their second halves
  float unit_;
};

// The same numbers, as they are.
struct FloatingPoint {
  Chunk<float> x;

  template <int kHalves>
  __device__ float2 times(PatchType<Fp8Patch>, const std::byte* from, const Scheme& scheme) const {
    const Fp8Patch patch(from, scheme);
    float2 sums = {};
#pragma unroll
    for (int j = 0; j < kPatchGroups; ++j) {
      const Chunk<float> upper = patch.weights(j, 0, scheme);
      const Chunk<float> lower = patch.weights(j, 1, scheme);
#pragma unroll
      for (int i = 0; i < kPad; ++i) {
        const float input = __shfl_sync(kAllLanes, x.at[i], 4 * j + threadIdx.x % 4);
        sums.x += upper.at[i] * input;
        sums.y += lower.at[i] * input;
      }
    }
    return sums;
  }
};

template <class P>
using InputFor = std::conditional_t<std::is_same_v<P, Fp8Patch>, FloatingPoint,
                                    FixedPoint<std::is_same_v<P, TablePatch<Packing::kTable8>>>>;

// What a warp has in shared memory for each strip, beside its patches: [row][t].
using StripSums = float4[kStripRows];

template <class P, int kHalves>
__global__ void __launch_bounds__(kWarpsPerSm * 32, 1)
    packed_matvec_kernel(const Matvec args, const Plan plan) {
  extern __shared__ uint4 shared[];
  __shared__ std::uint64_t barriers[kMaxWarps];
  __shared__ float squares_of[kMaxWarps];
  const std::byte* patches = begin_matvec(args);
  const DeviceMatrix& weight = args.weight;
  const int warps = blockDim.x / 32;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int first_strip = blockIdx.x * plan.strips;
  const int strips = min(plan.strips, weight.strips() - first_strip);
  const int bytes = plan.patch_bytes;
  auto* sums_of = reinterpret_cast<StripSums*>(shared);  // [warp][strip]
  const auto slot = [&](int held, int strip) {
    return reinterpret_cast<std::byte*>(sums_of + warps * plan.strips) +
           ((warp * plan.held + held) * plan.strips + strip) * bytes;
  };

  Copier copier(plan.bulk, barriers + warp);
  const auto fetch = [&](int across) {
#pragma unroll 1
    for (int held = 0; held < plan.held && across < weight.patches_across(); ++held) {
#pragma unroll 1
      for (int s = 0; s < strips; ++s) {
        const std::size_t patch = (first_strip + s) * weight.patches_across() + across;
        copier.start(slot(held, s), patches + patch * bytes, bytes);
      }
      across += warps;
    }
    copier.commit();
  };
  const auto numbers = [&](const float* of, int across) {
    const int col = across * kPatchCols + lane * kPad;
    return of && col < weight.cols ? *reinterpret_cast<const Chunk<float>*>(of + col)
                                   : Chunk<float>();
  };
  const Chunk<float> gain = numbers(args.norm, warp);
  fetch(warp);
  for (int i = lane; i < strips * kStripRows * 4; i += 32)
    (&sums_of[warp * plan.strips][0].x)[i] = 0;
  const int rows = strips * kStripRows;
  const int row = row_of_thread(args, first_strip * kStripRows, rows);
  wait_for_previous();

  const float addend = addend_of(args, row);
  float squares = 0;
  const auto prepare = [&](Chunk<float> x, const Chunk<float>& gains) {
#pragma unroll
    for (int i = 0; i < kPad; ++i) {
      squares += x.at[i] * x.at[i];
      x.at[i] *= args.norm ? gains.at[i] : 1;
    }
    return InputFor<P>{x};
  };
  Chunk<float> next = numbers(input_of(args), warp + warps);
  InputFor<P> input = prepare(numbers(input_of(args), warp), gain);
  copier.wait();
  for (int across = warp, held = 0;;) {
#pragma unroll 1
    for (int s = 0; s < strips; ++s) {
      float* sums = &sums_of[warp * plan.strips + s][0].x + lane;
      const float2 more =
          input.template times<kHalves>(PatchType<P>(), slot(held, s), weight.scheme);
      sums[0] += more.x;
      sums[32] += more.y;
    }
    across += warps;
    if (across >= weight.patches_across()) break;
    if (++held == plan.held) {
      held = 0;
      __syncwarp();
      fetch(across);
    }
    input = prepare(next, numbers(args.norm, across));
    next = numbers(input_of(args), across + warps);
    if (held == 0) copier.wait();
  }
  if (args.norm) squares = warp_sum(squares);
  if (lane == 0) squares_of[warp] = squares;
  __syncthreads();
  if (warp * 32 >= rows) return;

  const int mine = min(threadIdx.x, rows - 1);
  float total = 0;
  squares = 0;
#pragma unroll 8
  for (int from = 0; from < warps; ++from) {
    const float4 four = sums_of[from * plan.strips + mine / kStripRows][mine % kStripRows];
    total += (four.x + four.y) + (four.z + four.w);
    squares += squares_of[from];
  }
  finish_row(args, row, total, squares, addend);
}

template <class P>
auto kernel_for(const Scheme& scheme) {
  if constexpr (std::is_same_v<P, TablePatch<Packing::kTable8>>) {
    return packed_matvec_kernel<P, 2>;
  } else if constexpr (std::is_same_v<P, Patch<6>> ||
                       std::is_same_v<P, TablePatch<Packing::kTable16>>) {
    return has_half_groups(scheme) ? packed_matvec_kernel<P, 2> : packed_matvec_kernel<P, 1>;
  } else {
    return packed_matvec_kernel<P, 1>;
  }
}

}  // namespace

void packed_matvec(const Launch& launch, const Matvec& args) {
  const DeviceMatrix& weight = args.weight;
  const int bytes = patch_bytes(weight.scheme);
  const int room = std::min(kMaxSharedBytes, launch.gpu.block_shared_bytes - 1024);
  const int most_warps = std::min<int>(kMaxWarps, room / (bytes + sizeof(StripSums)));
  const int turns = ceil_div(weight.patches_across(), most_warps);
  const int warps = ceil_div(weight.patches_across(), turns);
  const auto needs = [&](int strips, int held) -> int {
    return warps * strips * (held * bytes + sizeof(StripSums));
  };
  Plan plan = {
      ceil_div(weight.strips() * args.chosen.count, kBlocksPerSm * launch.gpu.multiprocessors),
      turns, launch.gpu.hopper, bytes};
  plan.strips =
      std::clamp(std::min({plan.strips, kMaxStrips, room / needs(1, turns)}), 1, 2 * warps);
  while (needs(plan.strips, plan.held) > room) --plan.held;

  with_patch(weight.scheme, [&]<class P>(PatchType<P>) {
    const auto kernel = kernel_for<P>(weight.scheme);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room));
    share_sms(launch, kernel);
    start(launch, kernel, dim3(ceil_div(weight.strips(), plan.strips), args.chosen.count),
          warps * 32, needs(plan.strips, plan.held), args, plan);
  });
}

}  // namespace pd::cuda

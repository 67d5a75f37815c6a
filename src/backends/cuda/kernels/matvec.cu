// One token times plain weights. A block takes a few rows, and its threads share out the columns:
// each has its weights on their way into registers before the input even exists.

#include "backends/cuda/kernels/matvec.cuh"

namespace pd::cuda {
namespace {

constexpr int kMaxThreads = 256;

// kPad weights, as raw words.
template <class W>
struct Weights {
  static constexpr int kWords = kPad * sizeof(W) / 4;
  unsigned words[kWords];

  // Each is used once, so it should not push the input or the KV out of the caches.
  __device__ void load(const W* from, std::uint64_t evict_first) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "l"(reinterpret_cast<const unsigned*>(from) + i), "l"(evict_first)
                   : "memory");
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<W, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<W, half>) {
      return __half2float(__ushort_as_half(i % 2 ? words[i / 2] >> 16 : words[i / 2]));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    }
  }
};

// Sums kRows values over the warp at once, by trading half of them at each stage.
// Lane l ends with the total of row l / (32 / kRows).
template <int kRows>
__device__ float warp_sums(float (&values)[kRows]) {
#pragma unroll
  for (int offset = 16, half = kRows / 2; offset > 0; offset /= 2, half /= 2) {
    const bool upper = threadIdx.x & offset;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (i >= half) continue;
      const float given = upper ? values[i] : values[i + half];
      values[i] =
          (upper ? values[i + half] : values[i]) + __shfl_xor_sync(kAllLanes, given, offset);
    }
    if (half == 0) values[0] += __shfl_xor_sync(kAllLanes, values[0], offset);
  }
  return values[0];
}

// A thread holds kSlices chunks of each of kRows rows at a time.
template <class W, int kRows, int kSlices, bool kNormed>
__global__ void __launch_bounds__(kMaxThreads, sizeof(W) == 4 ? 2
                                               : kSlices == 3 ? 3
                                                              : 4)
    matvec_kernel(const DeviceMatrix weight, const Matvec args) {
  const int cols = weight.cols;
  const int stride = blockDim.x * kPad;
  if (args.chosen.fresh) wait_for_previous();
  let_next_start();
  const int expert = choice_at(args, blockIdx.y).expert;
  const W* rows =
      reinterpret_cast<const W*>(weight.of_expert(expert)) + std::size_t{blockIdx.x} * kRows * cols;
  std::uint64_t evict_first = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));

  Weights<W> weights[kSlices][kRows];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      const int col = first + s * stride;
      if (col >= cols) continue;
#pragma unroll
      for (int r = 0; r < kRows; ++r) weights[s][r].load(rows + r * cols + col, evict_first);
      if constexpr (kNormed) prefetch(args.norm + col);
    }
  };
  int first = threadIdx.x * kPad;
  fetch(first);
  const auto find_result = [&] {
    return Result(args, weight, blockIdx.x * kRows + threadIdx.x, blockIdx.z, threadIdx.x < kRows);
  };
  // A norm leaves no registers for this, and never comes with a residual.
  Result result = kNormed ? Result() : find_result();
  const float* input = args.x + (blockIdx.z * args.x_step + blockIdx.y * args.chosen.x_step);
  wait_for_previous();

  // Nothing uses it until the end, so the input's loads do not wait for it.
  const float residual = kNormed ? 0 : result.residual(args);
  float sums[kRows] = {};
  float squares = 0;
  while (first < cols) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      const int col = first + s * stride;
      if (col >= cols) continue;
      Chunk<float> x = *reinterpret_cast<const Chunk<float>*>(input + col);
      if constexpr (kNormed) {
        const Chunk<float> gain = *reinterpret_cast<const Chunk<float>*>(args.norm + col);
#pragma unroll
        for (int i = 0; i < kPad; ++i) {
          squares += x.at[i] * x.at[i];
          x.at[i] *= gain.at[i];
        }
      }
#pragma unroll
      for (int i = 0; i < kPad; ++i) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) sums[r] += weights[s][r][i] * x.at[i];
      }
    }
    first += kSlices * stride;
    fetch(first);
  }

  constexpr int kMaxWarps = kMaxThreads / 32;
  __shared__ float of_warps[kMaxWarps][kRows + 1];
  const int lane = threadIdx.x % 32;
  const float sum = warp_sums(sums);
  if constexpr (kNormed) squares = warp_sum(squares);
  if (lane % (32 / kRows) == 0) of_warps[threadIdx.x / 32][lane / (32 / kRows)] = sum;
  if (lane == 0) of_warps[threadIdx.x / 32][kRows] = squares;
  __syncthreads();
  if (threadIdx.x >= 32) return;

  float total = 0;
  squares = 0;
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if (warp * 32 >= blockDim.x) continue;
    total += of_warps[warp][lane % kRows];
    squares += of_warps[warp][kRows];
  }
  if constexpr (kNormed) result = find_result();
  result.finish(args, total, squares, result.bias(args) + residual);
}

template <class W, int kRows, int kSlices>
void start_matvec(const Launch& launch, const DeviceMatrix& weight, const Matvec& args) {
  const int chunks = weight.cols / kPad;
  const int rounds = ceil_div(chunks, kSlices * kMaxThreads);
  const int threads = round_up(ceil_div(chunks, kSlices * rounds), 32);
  const auto kernel =
      args.norm ? matvec_kernel<W, kRows, kSlices, true> : matvec_kernel<W, kRows, kSlices, false>;
  share_sms(launch, kernel);
  start(launch, kernel, dim3(ceil_div(weight.rows, kRows), args.chosen.count, args.tokens), threads,
        0, weight, args);
}

}  // namespace

void plain_matvec(const Launch& launch, const DeviceMatrix& weight, const Matvec& args) {
  with_type(weight.type, [&]<class W>(W) {
    const int slices = ceil_div(weight.cols, kPad * kMaxThreads);
    if (slices == 1) start_matvec<W, 8, 1>(launch, weight, args);
    if (slices == 2) start_matvec<W, 4, 2>(launch, weight, args);
    if (slices >= 3) start_matvec<W, 4, 3>(launch, weight, args);
  });
}

}  // namespace pd::cuda

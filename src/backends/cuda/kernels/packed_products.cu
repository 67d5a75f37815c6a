// Packed weights for several tokens. A warp turns a patch into 16-bit numbers, and then either
// multiplies them at once, straight from its registers, or stores them for cuBLASLt.

#include "backends/cuda/kernels/coded_patch.cuh"

namespace pd::cuda {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kBlockTokens = 32;
constexpr int kExpandWarps = 4;

// A warp's results, as [token][row]; the padding spreads a store over the banks.
using WarpSums = float[kBlockTokens][kStripRows + 4];

// The grid is [blocks of tokens][strips], flattened. The warps share out the columns.
template <class P, class T>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) packed_product_kernel(const Product args) {
  extern __shared__ uint4 shared[];
  auto* sums_of = reinterpret_cast<WarpSums*>(shared);
  const DeviceMatrix& weight = args.weight;
  const int warps = blockDim.x / 32;
  const int warp = threadIdx.x / 32;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const int token_blocks = ceil_div(args.tokens, +kBlockTokens);
  const int strip = blockIdx.x / token_blocks;
  const int first_token = blockIdx.x % token_blocks * kBlockTokens;
  const int tokens = min(args.tokens - first_token, +kBlockTokens);
  const T* x = static_cast<const T*>(args.x) + std::size_t{1} * (first_token + g) * weight.cols;

  float sums[kBlockTokens / 8][4] = {};
  for (int across = warp; across < weight.patches_across(); across += warps) {
    const P patch(weight, strip, across);
    wait_for_previous();
#pragma unroll
    for (int j = 0; j < kPatchGroups; ++j) {
      const int col = across * kPatchCols + j * kGroupCols + t * kPad;
      const uint4 upper = narrowed<T>(patch.weights(j, 0, weight.scheme));
      const uint4 lower = narrowed<T>(patch.weights(j, 1, weight.scheme));
#pragma unroll
      for (int n = 0; n < kBlockTokens / 8; ++n) {
        const bool real = n * 8 + g < tokens && col < weight.cols;
        const uint4 b =
            real ? *reinterpret_cast<const uint4*>(x + n * 8 * weight.cols + col) : uint4();
        mma<T>(sums[n], upper.x, lower.x, upper.y, lower.y, b.x, b.y);
        mma<T>(sums[n], upper.z, lower.z, upper.w, lower.w, b.z, b.w);
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kBlockTokens / 8; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums_of[warp][n * 8 + 2 * t + i % 2][g + i / 2 * 8] = sums[n][i];
  }
  __syncthreads();

  const int row = strip * kStripRows + threadIdx.x % kStripRows;
  if (row >= weight.rows) return;
  for (int token = threadIdx.x / kStripRows; token < tokens; token += blockDim.x / kStripRows) {
    const std::size_t at = std::size_t{1} * (first_token + token) * args.width + weight.out_of(row);
    float total = args.accumulate ? static_cast<const float*>(args.out)[at] : 0;
    for (int from = 0; from < warps; ++from) total += sums_of[from][token][row % kStripRows];
    if (args.out_type == DType::kF32) {
      static_cast<float*>(args.out)[at] = total;
    } else {
      static_cast<T*>(args.out)[at] = total;
    }
  }
}

// The grid is [strips][patches across, a warp for each].
template <class P, class T>
__global__ void expand_kernel(const DeviceMatrix weight, T* out) {
  const int across = blockIdx.y * kExpandWarps + threadIdx.x / 32;
  if (across >= weight.patches_across()) return;
  const P patch(weight, blockIdx.x, across);
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = blockIdx.x * kStripRows + lower * 8 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int j = 0; j < kPatchGroups; ++j) {
      const int col = across * kPatchCols + j * kGroupCols + threadIdx.x % 4 * kPad;
      const uint4 eight = narrowed<T>(patch.weights(j, lower, weight.scheme));
      if (row < weight.rows && col < weight.cols)
        *reinterpret_cast<uint4*>(out + std::size_t{1} * weight.out_of(row) * weight.cols + col) =
            eight;
    }
  }
}

template <class Use>
void with_patch_and_type(const DeviceMatrix& weight, const Use& use) {
  with_patch(weight.scheme, [&](auto patch) {
    if (weight.type == DType::kF16) use(patch, half());
    if (weight.type == DType::kBF16) use(patch, nv_bfloat16());
  });
}

}  // namespace

void packed_product(const Launch& launch, const Product& args) {
  const int across = args.weight.patches_across();
  const int warps = ceil_div(across, ceil_div(across, kMaxWarps));
  with_patch_and_type(args.weight, [&]<class P, class T>(PatchType<P>, T) {
    share_sms(launch, packed_product_kernel<P, T>);
    start(launch, packed_product_kernel<P, T>,
          args.weight.strips() * ceil_div(args.tokens, kBlockTokens), warps * 32,
          warps * sizeof(WarpSums), args);
  });
}

void expand(const Launch& launch, const DeviceMatrix& weight, void* out) {
  const dim3 grid(weight.strips(), ceil_div(weight.patches_across(), kExpandWarps));
  with_patch_and_type(weight, [&]<class P, class T>(PatchType<P>, T) {
    start(launch, expand_kernel<P, T>, grid, kExpandWarps * 32, 0, weight, static_cast<T*>(out));
  });
}

}  // namespace pd::cuda

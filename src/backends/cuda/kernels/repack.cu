#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/repack.h"

namespace pd::cuda {
namespace {

constexpr int kWarps = 4;

// The grid is [patches, a warp for each][experts].
template <int kWidth, bool kWhole>
__global__ void repack_kernel(const __grid_constant__ Repack args) {
  const int patch = blockIdx.x * kWarps + threadIdx.x / 32;
  const int across = args.to.patches_across();
  if (patch < args.to.strips() * across)
    repack_patch<kWidth, kWhole>(args, blockIdx.y, patch / across, patch % across,
                                 threadIdx.x % 32);
}

// The grid is [rows][experts].
template <class To>
__global__ void convert_kernel(const __grid_constant__ Repack args) {
  const auto [source, row] = args.find(blockIdx.x);
  const Repack::Source& from = args.sources[max(source, 0)];
  To* out = array_at<To>(args.out + blockIdx.y * args.to.expert_bytes) +
            std::size_t{blockIdx.x} * args.to.cols;
  with_type(from.type, [&]<class From>(From) {
    const From* in =
        reinterpret_cast<const From*>(args.from + blockIdx.y * args.from_step + from.offset) +
        std::size_t{1} * row * args.cols;
#pragma unroll 4
    for (int i = threadIdx.x; i < args.to.cols; i += blockDim.x)
      out[i] = source >= 0 && i < args.cols ? static_cast<float>(in[i]) : 0.0F;
  });
}

}  // namespace

void repack(const Launch& launch, const Repack& args, int experts) {
  if (!args.to.packed) {
    return with_type(args.to.type, [&]<class To>(To) {
      start(launch, convert_kernel<To>, dim3(round_up(args.to.rows, kPad), experts), 256, 0, args);
    });
  }
  const auto kernel = with_packing(args.to.scheme, [&]<int kWidth, bool kWhole>() {
    return static_cast<void (*)(Repack)>(repack_kernel<kWidth, kWhole>);
  });
  start(launch, kernel,
        dim3(ceil_div(args.to.strips() * args.to.patches_across(), kWarps), experts), kWarps * 32,
        0, args);
}

}  // namespace pd::cuda

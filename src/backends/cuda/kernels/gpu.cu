// What the current card can do, with the code that this build has for it.

#include "backends/cuda/kernels/warpgroup.cuh"

namespace pd::cuda {
namespace {

struct Compiled {
  bool hopper;
  bool warpgroups;
};

#if __CUDA_ARCH__ >= 900
__device__ Compiled compiled = {true, kHasWarpgroups};
#else
__device__ Compiled compiled = {false, false};
#endif

}  // namespace

Gpu current_gpu() {
  int device = 0;
  check(cudaGetDevice(&device));
  Compiled code = {};
  check(cudaMemcpyFromSymbolAsync(&code, compiled, sizeof(code), 0, cudaMemcpyDeviceToHost,
                                  cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
  Gpu gpu = {.hopper = code.hopper, .warpgroups = code.warpgroups};
  check(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&gpu.block_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               device));
  return gpu;
}

}  // namespace pd::cuda

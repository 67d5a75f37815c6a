#include "backends/cuda/cuda.h"

#include "backends/cuda/blas.h"
#include "backends/cuda/card.h"
#include "backends/cuda/kernels/kernels.h"
#include "backends/cuda/resources.h"
#include "backends/cuda/runner.h"
#include "backends/cuda/weights.h"
#include "base/error.h"
#include "base/system.h"

namespace pd::cuda {
namespace {

std::string why_none(cudaError_t status) {
  const int needed = CUDART_VERSION / 1000;
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (!card_is_present()) return "this machine has no NVIDIA GPU";
  if (driver == 0) return fmt::format("there is no NVIDIA driver; install one for CUDA {}", needed);
  if (driver / 1000 < needed) {
    return fmt::format("the driver is for CUDA {} and this build needs {}; update it",
                       driver / 1000, needed);
  }
  return fmt::format("{}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES", cudaGetErrorString(status));
}

DeviceInfo describe(int index) {
  DeviceInfo info = {.name = index == 0 ? "cuda" : fmt::format("cuda:{}", index)};
  cudaDeviceProp card = {};
  if (const cudaError_t status = cudaGetDeviceProperties(&card, index); status != cudaSuccess) {
    info.detail = why_none(status);
  } else if (card.major < 8) {
    info.detail = fmt::format("{} is sm_{}{}, and sm_80 or newer is needed", card.name, card.major,
                              card.minor);
  } else {
    info.detail = Blas::obstacle();
  }
  info.available = info.detail.empty();
  info.wasted = !info.available;
  if (info.available) {
    info.detail = fmt::format("{}, sm_{}{}, {} SMs, {}", card.name, card.major, card.minor,
                              card.multiProcessorCount, format_bytes(card.totalGlobalMem));
  }
  return info;
}

// Roughly what a runner needs beside its weights.
std::size_t working_bytes(const ModelSpec& spec) {
  const int width = std::get<MlpSpec>(spec.layers.front().feed_forward).width;
  const std::size_t logits_and_first_kv = std::size_t{512} << 20;
  const std::size_t full_step = (std::size_t{32} << 10) * (spec.hidden + width);
  const std::size_t expanded_matrix = std::size_t{4} * spec.hidden * width;
  return logits_and_first_kv + full_step + expanded_matrix;
}

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(CudaOptions options) : options_(std::move(options)) {}

  std::string name() const override { return "cuda"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return {}; }

  std::vector<DeviceInfo> devices() const override {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count);
        status != cudaSuccess || count == 0) {
      return {{name(), false, why_none(status), card_is_present()}};
    }
    std::vector<DeviceInfo> found(count);
    for (int index = 0; index < count; ++index) found[index] = describe(index);
    return found;
  }

  std::string limit(const Model& model, int index) const override {
    const AttentionSpec& spec = model.spec.attention(0);
    if (spec.head_dim > Heads::kMaxDim) {
      return fmt::format("its head size is {}, and the kernels go up to {}", spec.head_dim,
                         Heads::kMaxDim);
    }
    int shared = 0;
    std::size_t free = 0;
    std::size_t total = 0;
    cudaError_t status =
        cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
    if (status == cudaSuccess) status = cudaSetDevice(index);
    if (status == cudaSuccess) status = cudaMemGetInfo(&free, &total);
    if (status != cudaSuccess) return cudaGetErrorString(status);
    if (shared < tile_shared_bytes({spec.heads, spec.kv_heads, spec.head_dim})) {
      return "the GPU has too little shared memory for its head size";
    }
    const std::size_t needed = DeviceWeights::bytes_for(model) + working_bytes(model.spec);
    if (needed > free) {
      return fmt::format("it needs {} of GPU memory, and {} is free", format_bytes(needed),
                         format_bytes(free));
    }
    return "";
  }

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    require_features(name(), model->spec, features());
    if (const std::string why = limit(*model, options.index); !why.empty()) {
      fail("cuda cannot run this model: {}; use --device cpu", why);
    }
    return make_runner(model, options, options_);
  }

 private:
  CudaOptions options_;
};

}  // namespace
}  // namespace pd::cuda

namespace pd {

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options) {
  return std::make_unique<cuda::CudaBackend>(options);
}

}  // namespace pd

#include "backends/cuda/cuda.h"

#include <map>
#include <mutex>

#include "backends/cuda/blas.h"
#include "backends/cuda/card.h"
#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/pass.h"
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
    return fmt::format("the driver is for CUDA {} and this build needs {}; update it{}",
                       driver / 1000, needed,
                       driver / 1000 >= 12 ? ", or run `make cuda-toolkit` and build again" : "");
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

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(CudaOptions options) : options_(std::move(options)) {}

  std::string name() const override { return "cuda"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return Features::up_to(Feature::kLatentAttention); }

  std::vector<DeviceInfo> devices() const override {
    if (!options_.kernels.empty() && options_.kernels != "sm_80")
      return {{name(), false, "PD_CUDA_KERNELS can only be sm_80; change or unset it", true}};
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
    if (const int dim = most<AttentionSpec>(model.spec, &AttentionSpec::head_dim);
        dim > Heads::kMaxDim)
      return fmt::format("its head size is {}, and the kernels go up to {}", dim, Heads::kMaxDim);
    if (const int dim = most<LatentAttentionSpec>(model.spec, &LatentAttentionSpec::row_dim);
        dim > kMaxLatentRow)
      return fmt::format("its latent has {} numbers, and the kernels go up to {}", dim,
                         kMaxLatentRow);
    if (std::string why = DeviceWeights::obstacle(model); !why.empty()) return why;
    if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess)
      return cudaGetErrorString(status);
    const std::size_t free = free_memory();
    const std::size_t needed = runner_bytes(model);
    if (needed > free) {
      return fmt::format("it needs {} of GPU memory, and {} is free", format_bytes(needed),
                         format_bytes(free));
    }
    return "";
  }

  MemoryNeed memory_need(const Model& model, int index) const override {
    if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess)
      fail("cannot use cuda:{}: {}", index, cudaGetErrorString(status));
    return {fmt::format("the memory of cuda:{}", index), runner_bytes(model), free_memory()};
  }

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    require_features(name(), model->spec, features());
    if (const std::string why = limit(*model, options.index); !why.empty()) {
      fail("cuda cannot run this model: {}; use --device cpu", why);
    }
    return make_runner(model, options, options_, [&] { return upload(*model, options.index); });
  }

 private:
  std::shared_ptr<const DeviceWeights> upload(const Model& model, int index) const {
    const std::lock_guard lock(mutex_);
    const auto weights =
        std::make_shared<const DeviceWeights>(model, targets_[{&model, index}].lock());
    if (model.prediction_head) targets_[{model.prediction_head.get(), index}] = weights;
    return weights;
  }

  mutable std::mutex mutex_;
  // By their prediction head and their card.
  mutable std::map<std::pair<const Model*, int>, std::weak_ptr<const DeviceWeights>> targets_;
  CudaOptions options_;
};

}  // namespace
}  // namespace pd::cuda

namespace pd {

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options) {
  return std::make_unique<cuda::CudaBackend>(options);
}

}  // namespace pd

#include "backends/cuda/cuda.h"

#include <array>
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

std::string name_of(int index) { return index == 0 ? "cuda" : fmt::format("cuda:{}", index); }

DeviceInfo describe(int index) {
  DeviceInfo info = {.name = name_of(index)};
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

  std::string name() const override { return offloads() ? "cuda,cpu" : "cuda"; }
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
    if (const MemoryNeed need = memory_need(model, index); need.bytes > need.free && !offloads()) {
      return fmt::format("it needs {} of GPU memory, and {} is free{}", format_bytes(need.bytes),
                         format_bytes(need.free), options_.memory ? " within --gpu-memory" : "");
    }
    return "";
  }

  MemoryNeed memory_need(const Model& model, int index) const override {
    if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess)
      fail("cannot use cuda:{}: {}", index, cudaGetErrorString(status));
    return {is_integrated() ? kHostMemory : fmt::format("the memory of cuda:{}", index),
            DeviceWeights::bytes_for(model) + working_bytes(model, {}) + model.spec.state_bytes(),
            free_memory(options_.memory)};
  }

  std::vector<Holding> holdings(const Model& model, const RunnerOptions& options) const override {
    if (!offloads()) return {};
    const std::optional<Offloading> plan = plan_for(model, options, true);
    if (!plan) return otherwise().holdings(model, options);
    MemoryNeed need = memory_need(model, options.index);
    need.bytes = plan->card_weight_bytes + plan->pool_bytes + plan->working_bytes + plan->kv_bytes;
    std::vector<Holding> all = {{name_of(options.index),
                                 plan->host_weight_bytes > 0 ? "the rest" : "everything",
                                 plan->card_weight_bytes, plan->kv_bytes, need}};
    if (plan->host_weight_bytes > 0) {
      const std::size_t bytes = plan->host_weight_bytes;
      all.insert(all.begin(), {"cpu",
                               plan->describe(model.spec),
                               bytes,
                               0,
                               {.bytes = bytes + kHostWorkingBytes, .free = available_memory()}});
    }
    return all;
  }

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    require_features(name(), model->spec, features());
    if (const std::string why = limit(*model, options.index); !why.empty()) {
      fail("cuda cannot run this model: {}; use --device auto", why);
    }
    if (model->join && !target_of(*model, options.index)) {
      if (options_.otherwise) return otherwise().load(std::move(model), options);
      const MemoryNeed need = memory_need(*model, options.index);
      if (need.bytes + model->embedding.bytes() + model->head.bytes() > need.free)
        check(cudaErrorMemoryAllocation);
    }
    std::optional<Offloading> plan = plan_for(*model, options, true);
    Pinned tables =
        plan && plan->table_bytes > 0 && options_.pins ? try_pin(plan->table_bytes) : nullptr;
    if (plan && plan->table_bytes > 0 && !tables) plan = plan_for(*model, options, false);
    if (!plan) return otherwise().load(std::move(model), options);
    return make_runner(model, upload(*model, options.index, *plan, std::move(tables)), *plan,
                       options, options_);
  }

 private:
  static constexpr std::size_t kHostWorkingBytes = std::size_t{512} << 20;

  bool offloads() const { return options_.host_products != nullptr; }

  const Backend& otherwise() const {
    if (!options_.otherwise) check(cudaErrorMemoryAllocation);
    return *options_.otherwise;
  }

  std::optional<Offloading> plan_for(const Model& model, const RunnerOptions& options,
                                     bool pins_tables) const {
    if (!offloads() || model.join) return Offloading();
    const MemoryNeed card = memory_need(model, options.index);
    std::array<char, 32> bus = {};
    check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), options.index));
    std::optional<Offloading> plan =
        plan_offloading(model, options, {card.free, link_rate(bus.data()), pins_tables});
    if (plan && plan->host_weight_bytes > 0 && is_integrated()) return std::nullopt;
    if (options_.crowded) plan = crowded_plan(model, pins_tables);
    if (const std::size_t free = available_memory();
        plan && plan->any() && plan->host_weight_bytes + kHostWorkingBytes > free) {
      fail(
          "the model does not fit cuda,cpu: its weights take {}, of which the GPU has room for {}, "
          "and the machine has {} free for the rest; use a smaller model or type",
          format_bytes(model.bytes()), format_bytes(plan->card_weight_bytes), format_bytes(free));
    }
    return plan;
  }

  std::shared_ptr<const DeviceWeights> target_of(const Model& head, int index) const {
    const std::lock_guard lock(mutex_);
    std::erase_if(targets_, [](const auto& one) { return one.second.expired(); });
    return targets_[{&head, index}].lock();
  }

  std::shared_ptr<const DeviceWeights> upload(const Model& model, int index, const Offloading& plan,
                                              Pinned tables) const {
    const auto weights = std::make_shared<const DeviceWeights>(model, target_of(model, index), plan,
                                                               std::move(tables));
    const std::lock_guard lock(mutex_);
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

// The module's entry: MLX's device, and what it can hold.

#include <mlx/device.h>
#include <mlx/memory.h>
#include <mlx/transforms.h>
#include <mlx/version.h>

#include <algorithm>
#include <cstdlib>

#include "backends/mlx/entry.h"
#include "backends/mlx/module/blocks.h"
#include "backends/mlx/module/runner.h"
#include "backends/mlx/module/session.h"
#include "base/error.h"
#include "base/system.h"

namespace pd::mlx {
namespace {

struct Hardware {
  bool gpu = false;
  std::string name = "the CPU";
  std::size_t working_set = 0;  // what Metal recommends that a process keep to; 0 elsewhere
  bool has_block_kernel = false;
};

template <class T>
T fact(const char* key, const T& fallback) {
  const auto& facts = mx::device_info(mx::default_device());
  const auto found = facts.find(key);
  const T* value = found == facts.end() ? nullptr : std::get_if<T>(&found->second);
  return value ? *value : fallback;
}

// Also runs a kernel, so that a GPU that is listed but does not work is found out here.
Hardware probe() {
  // An M5 would otherwise round the operands of f32 products to 10 bits.
  ::setenv("MLX_ENABLE_TF32", "0", /*overwrite=*/0);
  mx::eval(mx::array(1.0F) + mx::array(1.0F));
  const bool has_block_kernel = static_cast<bool>(Blocks::product());
  if (mx::default_device() == mx::Device::cpu) return {};
  return {true, fact<std::string>("device_name", "a GPU"),
          fact<std::size_t>("max_recommended_working_set_size", 0), has_block_kernel};
}

class MlxBackend : public Backend {
 public:
  explicit MlxBackend(const MlxOptions& options) : narrow_on_cpu_(options.narrow_on_cpu) {
    try {
      hardware_ = MlxThread::instance().call(probe);
    } catch (const std::exception& error) {
      throw Error(describe_fault(error));
    }
  }

  std::string name() const override { return "mlx"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return Features::up_to(Feature::kLatentAttention); }

  std::vector<DeviceInfo> devices() const override {
    std::string detail =
        fmt::format("MLX {}{} on {}", mx::version(), PD_MLX_BUILT_FOR, hardware_.name);
    if (hardware_.working_set > 0) detail += ", " + format_bytes(hardware_.working_set);
    if (hardware_.gpu && !hardware_.has_block_kernel)
      detail += "; our kernel for K types failed its check, so those decode more slowly";
    if (!hardware_.gpu) detail += ", where it is far slower than the cpu device";
    return {{name(), true, detail}};
  }

  std::string limit(const Model& model, int /*index*/) const override {
    for (std::size_t layer = 0; layer < model.layers.size(); ++layer) {
      if (Experts::stackable(model.layers[layer].experts)) continue;
      return fmt::format("the experts of layer {} differ in their encodings", layer);
    }
    if (const MemoryNeed need = memory_need(model, 0); need.bytes > need.free) {
      return fmt::format("it needs {} of memory, and {} is free", format_bytes(need.bytes),
                         format_bytes(need.free));
    }
    return "";
  }

  MemoryNeed memory_need(const Model& model, int /*index*/) const override {
    return {.bytes = weight_bytes(model) + kWorkingBytes, .free = free_bytes()};
  }

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    require_features(name(), model->spec, features());
    if (const std::string why = limit(*model, options.index); !why.empty()) {
      fail("mlx cannot run this model: {}; use another model, or --device cpu", why);
    }
    // Otherwise macOS may page the weights out between steps.
    if (hardware_.working_set > 0) {
      MlxThread::instance().call([&] { mx::set_wired_limit(hardware_.working_set); });
    }
    // Half, since growing a cache holds the old one and the new for a moment.
    const std::size_t free = free_bytes();
    const std::size_t spare = (free - std::min(free, weight_bytes(*model))) / 2;
    const DType type = compute_type(*model);
    return make_runner(std::move(model), options, type, spare, hardware_.gpu ? 2048 : 256);
  }

 private:
  static constexpr std::size_t kWorkingBytes = std::size_t{256} << 20;  // activations and logits

  DType compute_type(const Model& model) const {
    return hardware_.gpu || narrow_on_cpu_ ? model.type() : DType::kF32;
  }

  std::size_t weight_bytes(const Model& model) const {
    return Transformer::most_bytes(model, compute_type(model));
  }

  std::size_t free_bytes() const {
    if (hardware_.working_set == 0) return available_memory();
    const std::size_t used = MlxThread::instance().call(mx::get_active_memory);
    return hardware_.working_set - std::min(hardware_.working_set, used);
  }

  bool narrow_on_cpu_;
  Hardware hardware_;
};

}  // namespace
}  // namespace pd::mlx

pd::Backend* pd_new_mlx_backend(const pd::MlxOptions* options) {
  return new pd::mlx::MlxBackend(*options);
}

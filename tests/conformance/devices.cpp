#include "conformance/devices.h"

#include <algorithm>

#include "backends/coreml/ane/stand_in.h"
#include "backends/coreml/coreml.h"
#include "backends/cpu/cpu.h"
#include "backends/cpu/host_products.h"
#include "backends/cuda/cuda.h"
#include "backends/mlx/mlx.h"
#include "backends/reference/reference.h"
#include "conformance/loopback_worker.h"
#include "device/spread.h"
#include "support/support.h"

namespace pd::test {

// A back end joins the suite with a line here.
std::vector<Device> all_devices() {
  constexpr Tolerance kFp32 = {1e-5, 1e-4};
  constexpr Tolerance kF16Kv = {3e-3, 0.01};
  constexpr Tolerance kF16Activations = {0.01, 0.04};
  constexpr Tolerance kBf16Activations = {0.025, 0.08};
  constexpr Tolerance kInt8Activations = {0.04, 0.15};
  constexpr bool kVariant = true;
  static const TempDir exports;
  const CoreMlOptions core_ml = {{.chunk = 32, .context = 192, .layers_per_package = 2},
                                 exports.path()};
#ifdef __APPLE__
  constexpr Tolerance kMlx = kF16Activations;
#else
  constexpr Tolerance kMlx = kFp32;
#endif

  std::vector<Device> devices = {
      {"reference", make_reference_backend(), kFp32},
      {"cpu", make_cpu_backend(), kF16Kv, !kVariant, kInt8Activations},
      {"cuda", make_cuda_backend(), kBf16Activations},
      {"cuda_sm80", make_cuda_backend({.kernels = "sm_80"}), kBf16Activations, kVariant},
      {"cuda_offloading", make_cuda_backend({.host_products = cpu_products(), .crowded = true}),
       kBf16Activations, kVariant, kInt8Activations},
      {"mlx", make_mlx_backend(), kMlx},
      {"mlx_16_bit", make_mlx_backend({.narrow_on_cpu = true}), kF16Activations, kVariant},
      {"ane_sim", make_ane_sim_backend(core_ml), kF16Activations},
      {"ane", make_ane_backend(core_ml, {}), kF16Activations},
      {"ane_stand_in", make_ane_backend(core_ml, stand_in_options()), kF16Activations, kVariant},
      {"remote", make_loopback_worker(make_cpu_backend()), kF16Kv, !kVariant, kInt8Activations},
      {"remote_q8", make_loopback_worker(make_reference_backend(), {.q8 = true}), kInt8Activations,
       kVariant, kInt8Activations},
      {"remote_spread",
       make_loopback_worker(make_spread_backend(
           {{"cpu", make_cpu_backend()}, {"reference", make_reference_backend()}})),
       kF16Kv, kVariant, kInt8Activations},
      {"remote_cuda_offloading",
       make_loopback_worker(make_cuda_backend({.host_products = cpu_products(), .crowded = true})),
       kBf16Activations, kVariant, kInt8Activations},
      {"remote_cuda", make_loopback_worker(make_cuda_backend()), kBf16Activations, kVariant},
  };
  const auto spread = [&](const std::string& first, const std::string& second,
                          Tolerance tolerance) {
    const auto named = [&](const std::string& name) {
      return SpreadDevice{name, std::ranges::find(devices, name, &Device::name)->backend};
    };
    devices.push_back({first + "_and_" + second, make_spread_backend({named(first), named(second)}),
                       tolerance, kVariant, kInt8Activations});
  };
  spread("cuda", "cuda", kBf16Activations);
  spread("cpu", "reference", kF16Kv);
  spread("cpu", "mlx", std::ranges::max({kF16Kv, kMlx}, {}, &Tolerance::logprob));
  spread("mlx", "cpu", std::ranges::max({kF16Kv, kMlx}, {}, &Tolerance::logprob));
  const std::vector<std::string> sets = cpu_instruction_sets();
  for (std::size_t i = 1; i < sets.size(); ++i) {
    devices.push_back(
        {"cpu_" + sets[i], make_cpu_backend(sets[i]), kF16Kv, kVariant, kInt8Activations});
  }
  return devices;
}

std::vector<Device> decode_devices() {
  std::vector<Device> devices = all_devices();
  std::erase_if(devices, [](const Device& device) { return !device.backend->decodes(); });
  return devices;
}

std::vector<std::tuple<Device, Device>> all_pairs() {
  std::vector<std::tuple<Device, Device>> pairs;
  const std::vector<Device> decoders = decode_devices();
  for (const Device& prefill : all_devices()) {
    for (const Device& decode : decoders) {
      const bool partners = decode.name == (prefill.backend->decodes() ? prefill.name : "cpu");
      if (partners || (!prefill.variant && !decode.variant)) pairs.emplace_back(prefill, decode);
    }
  }
  return pairs;
}

std::vector<std::tuple<Device, Device>> feature_pairs() {
  std::vector<std::tuple<Device, Device>> pairs;
  const std::vector<Device> devices = all_devices();
  const Device& reference = devices.front();
  for (const Device& device : devices) {
    const bool decodes = device.backend->decodes();
    pairs.emplace_back(device, decodes ? device : reference);
    if (!decodes || device.variant || &device == &reference) continue;
    pairs.emplace_back(device, reference);
    pairs.emplace_back(reference, device);
  }
  return pairs;
}

std::string Device::refusal(const Model& model) const {
  const std::string missing = missing_features(model.spec, backend->features());
  return missing.empty() ? "" : name + ": " + missing;
}

std::string Device::unavailable() const {
  const DeviceInfo info = backend->devices().front();
  return info.available ? "" : name + ": " + info.detail;
}

std::unique_ptr<Runner> Device::load(std::shared_ptr<const Model> model,
                                     RunnerOptions options) const {
  return backend->load(std::move(model), options);
}

}  // namespace pd::test

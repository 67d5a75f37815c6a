#include "conformance/devices.h"

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "backends/reference/reference.h"

namespace pd::test {

// A back end joins the suite with a line here.
std::vector<Device> all_devices() {
  constexpr Tolerance kFp32 = {1e-5, 1e-4};
  constexpr Tolerance kF16Kv = {3e-3, 0.01};
  constexpr Tolerance kBf16Activations = {0.025, 0.08};
  std::vector<Device> devices = {
      {"reference", make_reference_backend(), kFp32},
      {"cpu", make_cpu_backend(), kF16Kv},
      {"cuda", make_cuda_backend(), kBf16Activations},
      {"cuda_sm80", make_cuda_backend({.baseline_only = true}), kBf16Activations},
  };
  const std::vector<std::string> sets = cpu_instruction_sets();
  for (std::size_t i = 1; i < sets.size(); ++i)
    devices.push_back({"cpu_" + sets[i], make_cpu_backend(sets[i]), kF16Kv});
  return devices;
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

#include "backends/coreml/coreml.h"

#include "backends/coreml/driver.h"
#include "backends/coreml/sim/simulator.h"

namespace pd {
namespace {

class AneSimBackend : public Backend {
 public:
  explicit AneSimBackend(CoreMlOptions options) : options_(std::move(options)) {}

  std::string name() const override { return "ane-sim"; }
  bool uses_host_threads() const override { return true; }
  Features features() const override { return coreml::kFeatures; }
  bool decodes() const override { return false; }
  std::vector<DeviceInfo> devices() const override {
    return {{name(), true,
             "simulator: the Neural Engine's packages in fp16 on the CPU, for prefill only"}};
  }
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    return coreml::make_prefill_runner(std::move(model), options, options_,
                                       coreml::make_simulator(options.threads));
  }

 private:
  CoreMlOptions options_;
};

}  // namespace

std::unique_ptr<Backend> make_ane_sim_backend(CoreMlOptions options) {
  return std::make_unique<AneSimBackend>(std::move(options));
}

}  // namespace pd

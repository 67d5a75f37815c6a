// Stands in for the back end where there is no CUDA toolkit.

#include "backends/cuda/card.h"
#include "backends/cuda/cuda.h"
#include "base/error.h"

namespace pd {
namespace {

class NotBuilt : public Backend {
 public:
  std::string name() const override { return "cuda"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return {}; }
  std::vector<DeviceInfo> devices() const override {
    return {{name(), false,
             "this build has no CUDA back end; on Linux, run `make cuda-toolkit`, then `make`",
             cuda::card_is_present()}};
  }
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> /*model*/,
                               const RunnerOptions& /*options*/) const override {
    throw Error(devices().front().detail);
  }
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& /*options*/) {
  return std::make_unique<NotBuilt>();
}

}  // namespace pd

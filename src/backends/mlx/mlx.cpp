// The part that is linked into the program. It opens the module, which alone depends on MLX.

#include "backends/mlx/mlx.h"

#include <dlfcn.h>

#include <mutex>

#include "backends/mlx/entry.h"
#include "base/companion.h"
#include "base/error.h"

namespace pd::mlx {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kModuleName = PD_MLX_MODULE;  // empty in a build without MLX

fs::path find_module() {
  if (kModuleName.empty()) {
    fail(
        "this build has no MLX back end; `make` adds it on macOS 14 or newer with Apple silicon, "
        "and on Linux with glibc 2.35 or newer");
  }
  fs::path path = find_companion(kModuleName);
  if (!fs::exists(path)) {
    fail("{} is neither in {} nor in ../lib; put it there, or run `make`", kModuleName,
         path.parent_path().string());
  }
  return path;
}

// The module is never closed, since MLX's threads run until the process ends.
std::unique_ptr<Backend> open_module(const MlxOptions& options) {
  const fs::path path = options.module.empty() ? find_module() : options.module;
  void* module = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module ? ::dlsym(module, "pd_new_mlx_backend") : nullptr;
  if (!entry) {
    const std::string_view why = ::dlerror();
    fail("MLX cannot be loaded: {}; run `make` to set it up again", why.substr(0, why.find('\n')));
  }
  return std::unique_ptr<Backend>(reinterpret_cast<decltype(&pd_new_mlx_backend)>(entry)(&options));
}

class LazyBackend : public Backend {
 public:
  explicit LazyBackend(MlxOptions options) : options_(std::move(options)) {}

  std::string name() const override { return "mlx"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return opened() ? backend_->features() : Features(); }

  std::vector<DeviceInfo> devices() const override {
    if (opened()) return backend_->devices();
#if defined(__APPLE__) && defined(__aarch64__)
    return {{.name = name(), .detail = why_not_, .wasted = true }};
#else
    return {{.name = name(), .detail = why_not_}};
#endif
  }

  MemoryNeed memory_need(const Model& model, int index) const override {
    return opened() ? backend_->memory_need(model, index) : MemoryNeed();
  }

  std::string limit(const Model& model, int index) const override {
    return opened() ? backend_->limit(model, index) : why_not_;
  }

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    if (!opened()) throw Error(why_not_);
    return backend_->load(std::move(model), options);
  }

 private:
  bool opened() const {
    std::call_once(once_, [&] {
      try {
        backend_ = open_module(options_);
      } catch (const std::exception& error) {
        why_not_ = error.what();
      }
    });
    return backend_ != nullptr;
  }

  MlxOptions options_;
  mutable std::once_flag once_;
  mutable std::unique_ptr<Backend> backend_;
  mutable std::string why_not_;
};

}  // namespace
}  // namespace pd::mlx

namespace pd {

std::unique_ptr<Backend> make_mlx_backend(MlxOptions options) {
  return std::make_unique<mlx::LazyBackend>(std::move(options));
}

}  // namespace pd

#include "backends/coreml/ane/ane.h"

#include <unistd.h>

#include <cstring>
#include <vector>

#include "backends/coreml/ane/compiled_model.h"
#include "backends/coreml/ane/core_ml_package.h"
#include "backends/coreml/ane/kv_check.h"
#include "backends/coreml/ane/placement.h"
#include "backends/coreml/ane/probe.h"
#include "backends/coreml/driver.h"
#include "backends/coreml/export.h"
#include "base/system.h"

namespace pd::ane {
namespace {

// With less of the cost there, the rest is likely to take most of the time.
constexpr double kExpectedShare = 0.9;

// What loading one runner finds out.
struct Findings {
  std::filesystem::path folder;          // of the export
  std::vector<AnePlacement> placements;  // of each package's functions
  double first_load_ms = 0;
  double load_ms = 0;
  bool loaded = false;
};

class CoreMlExecutor : public coreml::Executor {
 public:
  CoreMlExecutor(std::shared_ptr<const ObjC> objc, AneOptions options, CoreMlReports reports,
                 std::shared_ptr<Findings> findings)
      : objc_(std::move(objc)),
        options_(std::move(options)),
        reports_(std::move(reports)),
        findings_(std::move(findings)) {}

  void prepare(const std::filesystem::path& package, const std::string& function) override {
    findings_->folder = package.parent_path();
    findings_->placements.push_back(probe(*objc_, package, function, options_, reports_).placement);
  }

  std::unique_ptr<coreml::LoadedPackage> load(const std::filesystem::path& package,
                                              const std::string& function) override {
    findings_->first_load_ms += probe(*objc_, package, function, options_, reports_).load_ms;
    const Clock::time_point began = Clock::now();
    auto loaded = std::make_unique<CoreMlPackage>(objc_, package, function);
    findings_->load_ms += milliseconds(Clock::now() - began);
    return loaded;
  }

 private:
  std::shared_ptr<const ObjC> objc_;
  AneOptions options_;
  CoreMlReports reports_;
  std::shared_ptr<Findings> findings_;
};

class AneBackend : public Backend {
 public:
  AneBackend(CoreMlOptions options, AneOptions ane)
      : options_(std::move(options)), ane_(std::move(ane)) {}

  std::string name() const override { return "ane"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return coreml::kFeatures; }
  bool decodes() const override { return false; }

  std::vector<DeviceInfo> devices() const override {
    try {
      return {inspect(ObjC(ane_.runtime))};
    } catch (const Error& error) {
      return {{.name = name(), .detail = error.what()}};
    }
  }

  // The Neural Engine has a copy of the weights, beside the decoder's.
  std::string limit(const Model& model, int /*index*/) const override {
    const std::size_t own = coreml::resident_bytes(model, shape_for(ObjC(ane_.runtime)));
    // The decoder may have been loaded already.
    const std::size_t free = available_memory() + std::min(held_memory(), model.bytes());
    if (own + model.bytes() <= free) return "";
    return fmt::format(
        "the Neural Engine needs {} of memory beside the decoder's {}, and {} is free; a smaller "
        "--ane-context or --ane-weights needs less",
        format_bytes(own), format_bytes(model.bytes()), format_bytes(free));
  }

  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& runner_options) const override {
    const DeviceInfo device = devices().front();
    if (!device.available) fail("ane is unavailable: {}", device.detail);
    const auto objc = std::make_shared<const ObjC>(ane_.runtime, ane_.cpu_only);
    ExportOptions shape = shape_for(*objc);
    try {
      return load_as(shape, objc, model, runner_options);
    } catch (const Error& error) {
      // Some Macs refuse a package of several functions, and name this property.
      if (shape.macos != 0 || !std::strstr(error.what(), "functionName")) throw;
      options_.reports.warn(
          "this Mac takes one capacity to a package; --macos 14 saves trying more");
      shape.macos = 14;
      return load_as(shape, objc, model, runner_options);
    }
  }

 private:
  ExportOptions shape_for(const ObjC& objc) const {
    const Pool pool(objc);
    ExportOptions shape = options_.shape;
    if (!objc.responds(objc.create("MLModelConfiguration").get(), "setFunctionName:"))
      shape.macos = 14;
    return shape;
  }

  std::unique_ptr<Runner> load_as(const ExportOptions& shape,
                                  const std::shared_ptr<const ObjC>& objc,
                                  const std::shared_ptr<const Model>& model,
                                  const RunnerOptions& runner_options) const {
    const auto findings = std::make_shared<Findings>();
    CoreMlOptions options = options_;
    options.shape = shape;
    options.disk_copies = 3;  // the packages, their compiled form, and the system's own
    // The check's steps are none of the caller's.
    options.reports.step = [findings, step = options_.reports.step](const auto& statistics) {
      if (findings->loaded) step(statistics);
    };
    std::unique_ptr<Runner> runner = coreml::make_prefill_runner(
        model, runner_options, options,
        std::make_unique<CoreMlExecutor>(objc, ane_, options.reports, findings));
    AnePlacement placement = combine(findings->placements);
    placement.first_load_ms = findings->first_load_ms;
    placement.load_ms = findings->load_ms;
    report(placement);
    if (ane_.check_against) {
      check_kv(*runner, *ane_.check_against, model, options,
               beside(*objc, findings->folder / "kv-check", "json"), objc->system_version());
    }
    findings->loaded = true;
    return runner;
  }

  DeviceInfo inspect(const ObjC& objc) const {
    if (!objc.responds(objc.type("MLModel"), "availableComputeDevices")) {
      fail("needs macOS 14 or later; update macOS");
    }
    if (!ane_.cpu_only && !has_neural_engine(objc)) {
      fail(
          "Core ML finds no Neural Engine, as on an Intel Mac or in a virtual machine; "
          "ane-sim simulates one");
    }
    if (const auto program = probe_program(ane_); ::access(program.c_str(), X_OK) != 0) {
      return {.name = name(),
              .detail = fmt::format("{} is missing; build or install it again", program.string()),
              .wasted = true};
    }
    return {.name = name(),
            .available = true,
            .detail = !ane_.runtime.empty()
                          ? "a stand-in for Core ML that runs on the CPU, not a Neural Engine"
                      : ane_.cpu_only
                          ? "Core ML on the CPU alone, not the Neural Engine"
                          : "Neural Engine through Core ML, macOS " + objc.system_version()};
  }

  void report(const AnePlacement& placement) const {
    ane_.placement(placement);
    if (ane_.cpu_only) return;
    if (!placement.unknown.empty()) {
      options_.reports.warn("cannot tell whether prefill runs on the Neural Engine: " +
                            placement.unknown);
    } else if (placement.neural_engine < kExpectedShare) {
      options_.reports.warn(fmt::format(
          "Core ML plans to run prefill partly or wholly off the Neural Engine: {}; try fewer "
          "layers in a package or the other attention layout",
          placement.summary()));
    }
  }

  CoreMlOptions options_;
  AneOptions ane_;
};

}  // namespace
}  // namespace pd::ane

std::unique_ptr<pd::Backend> pd::make_ane_backend(CoreMlOptions options, AneOptions ane) {
  return std::make_unique<ane::AneBackend>(std::move(options), std::move(ane));
}

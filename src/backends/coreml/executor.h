#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

namespace pd::coreml {

// f16 arrays by feature name, each contiguous and row-major in the shape that the package declares.
using Inputs = std::map<std::string, std::span<const std::uint16_t>>;
using Outputs = std::map<std::string, std::span<std::uint16_t>>;

// One package, ready to run. One thread makes, calls and destroys it.
class LoadedPackage {
 public:
  virtual ~LoadedPackage() = default;

  // Takes every input and fills every output. Throws Error, and may be called again afterwards.
  virtual void predict(const Inputs& inputs, const Outputs& outputs) = 0;

  // The largest finite magnitude inside the last prediction, or 0 if that cannot be seen.
  virtual float largest_activation() const { return 0; }
};

// What runs packages for the prefill driver: Core ML, or the simulator.
class Executor {
 public:
  virtual ~Executor() = default;

  // `package` is an .mlpackage folder, whose contents never change under that path. Throws Error.
  virtual std::unique_ptr<LoadedPackage> load(const std::filesystem::path& package) = 0;
};

}  // namespace pd::coreml

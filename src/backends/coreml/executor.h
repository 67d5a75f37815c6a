#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "backends/coreml/half.h"
#include "base/error.h"
#include "base/types.h"

namespace pd::coreml {

// By feature name, each contiguous and row-major in the shape that the package declares.
using Outputs = std::map<std::string, std::span<Half>>;

// One function of a package, ready to run. One thread makes, calls and destroys it. Its functions
// throw Error, and may be called again afterwards.
class LoadedPackage {
 public:
  virtual ~LoadedPackage() = default;

  virtual bool has_input(const std::string& name) const = 0;
  // Inputs start as zeros, and keep what is written. `numbers` has these columns of the last axis,
  // for each row in turn.
  virtual void write(const std::string& name, Range columns, std::span<const Half> numbers) = 0;
  virtual void predict(const Outputs& outputs) = 0;
  // The largest finite magnitude inside the last prediction, or 0 if that cannot be seen.
  virtual float largest_activation() const { return 0; }

 protected:
  static void check_columns(const std::string& name, std::size_t rows, std::size_t width,
                            Range columns, std::size_t numbers) {
    if (columns.begin < 0 || columns.empty() || columns.end > width ||
        numbers != rows * columns.size()) {
      fail("the package's {} has {} rows of {}, but was given {} numbers for columns {} to {}",
           name, rows, width, numbers, columns.begin, columns.end - 1);
    }
  }
};

// What runs packages for the prefill driver: Core ML, or the simulator.
class Executor {
 public:
  virtual ~Executor() = default;

  // `package` is an .mlpackage folder, whose contents never change under that path. Both throw
  // Error. The first does what is slow about a first load, and takes no memory.
  virtual void prepare(const std::filesystem::path& /*package*/, const std::string& /*function*/) {}
  virtual std::unique_ptr<LoadedPackage> load(const std::filesystem::path& package,
                                              const std::string& function) = 0;
};

}  // namespace pd::coreml

#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "backends/coreml/ane/objc.h"
#include "backends/coreml/ane/surface.h"
#include "backends/coreml/executor.h"

namespace pd::ane {

// One function of a package, loaded by Core ML in this process.
class CoreMlPackage : public coreml::LoadedPackage {
 public:
  // Throws Error.
  CoreMlPackage(std::shared_ptr<const ObjC> objc, const std::filesystem::path& package,
                const std::string& function);
  ~CoreMlPackage() override;

  bool has_input(const std::string& name) const override { return inputs_.contains(name); }
  void write(const std::string& name, Range columns,
             std::span<const coreml::Half> numbers) override;
  void predict(const coreml::Outputs& outputs) override;

 private:
  using Surfaces = std::map<std::string, Surface>;

  Surfaces make_surfaces(Id descriptions) const;

  std::shared_ptr<const ObjC> objc_;
  // Made once. No array is both an input and an output, which is known to slow Core ML down.
  Surfaces inputs_;
  Surfaces outputs_;
  Ref features_;
  Ref options_;
  Ref model_;
};

}  // namespace pd::ane

#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "backends/coreml/ane/objc.h"
#include "backends/coreml/ane/surface.h"
#include "backends/coreml/executor.h"

namespace pd::ane {

// A package loaded by Core ML in this process.
class CoreMlPackage : public coreml::LoadedPackage {
 public:
  // Throws Error.
  CoreMlPackage(std::shared_ptr<const ObjC> objc, const std::filesystem::path& package);
  ~CoreMlPackage() override;

  void predict(const coreml::Inputs& inputs, const coreml::Outputs& outputs) override;
  // One prediction whose result is dropped, on the last inputs or on zeros.
  void rehearse();

 private:
  using Surfaces = std::map<std::string, Surface>;

  Surfaces make_surfaces(Id descriptions) const;
  Id run();

  std::shared_ptr<const ObjC> objc_;
  // Made once. No array is both an input and an output, which is known to slow Core ML down.
  Surfaces inputs_;
  Surfaces outputs_;
  Ref features_;
  Ref options_;
  Ref model_;
};

}  // namespace pd::ane

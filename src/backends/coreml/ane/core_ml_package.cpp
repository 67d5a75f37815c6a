#include "backends/coreml/ane/core_ml_package.h"

#include "backends/coreml/ane/compiled_model.h"

namespace pd::ane {
namespace {

Surface& surface_named(std::map<std::string, Surface>& surfaces, const std::string& name) {
  const auto found = surfaces.find(name);
  if (found == surfaces.end()) fail("the package has no array '{}'; export it again", name);
  return found->second;
}

}  // namespace

CoreMlPackage::CoreMlPackage(std::shared_ptr<const ObjC> objc, const std::filesystem::path& package,
                             const std::string& function)
    : objc_(std::move(objc)),
      features_(objc_->adopt(nullptr)),
      options_(objc_->adopt(nullptr)),
      model_(objc_->adopt(nullptr)) {
  const Pool pool(*objc_);
  model_ = load_compiled(*objc_, package, function);
  Id description = objc_->send(model_.get(), "modelDescription");
  inputs_ = make_surfaces(objc_->send(description, "inputDescriptionsByName"));
  outputs_ = make_surfaces(objc_->send(description, "outputDescriptionsByName"));

  std::map<std::string, Id> values;
  for (const auto& [name, surface] : inputs_) {
    values[name] =
        objc_->send(objc_->type("MLFeatureValue"), "featureValueWithMultiArray:", surface.array());
  }
  Id named = objc_->dictionary(values);
  Id error = nullptr;
  features_.reset(objc_->send(objc_->allocate("MLDictionaryFeatureProvider"),
                              "initWithDictionary:error:", named, &error));
  if (!features_)
    fail("Core ML refused the inputs: {}; use another device", objc_->describe(error));

  std::map<std::string, Id> backings;
  for (const auto& [name, surface] : outputs_) backings[name] = surface.array();
  options_ = objc_->create("MLPredictionOptions");
  objc_->send<void>(options_.get(), "setOutputBackings:", objc_->dictionary(backings));
}

// The model goes first, since it may still be using the arrays.
CoreMlPackage::~CoreMlPackage() {
  const Pool pool(*objc_);
  model_.reset();
  options_.reset();
  features_.reset();
  outputs_.clear();
  inputs_.clear();
}

CoreMlPackage::Surfaces CoreMlPackage::make_surfaces(Id descriptions) const {
  Surfaces surfaces;
  for (Id key : objc_->elements(objc_->send(descriptions, "allKeys"))) {
    const std::string name = objc_->text(key);
    Id array = objc_->send(objc_->send(descriptions, "objectForKey:", key), "multiArrayConstraint");
    if (!array || objc_->send<Integer>(array, "dataType") != kFloat16) {
      fail("the package's '{}' is not an f16 array; export it again", name);
    }
    surfaces.try_emplace(name, *objc_, objc_->integers(objc_->send(array, "shape")));
  }
  return surfaces;
}

void CoreMlPackage::write(const std::string& name, Range columns,
                          std::span<const coreml::Half> numbers) {
  Surface& surface = surface_named(inputs_, name);
  check_columns(name, surface.size() / surface.width(), surface.width(), columns, numbers.size());
  surface.write(columns, numbers);
}

void CoreMlPackage::predict(const coreml::Outputs& outputs) {
  const Pool pool(*objc_);
  Id error = nullptr;
  Id result = objc_->send(model_.get(), "predictionFromFeatures:options:error:", features_.get(),
                          options_.get(), &error);
  if (!result) fail("a Core ML prediction failed: {}; use another device", objc_->describe(error));
  // A backing is only a request, so what counts is the array that came back.
  for (const auto& [name, numbers] : outputs) {
    const Surface& surface = surface_named(outputs_, name);
    if (numbers.size() != surface.size())
      fail("the package's '{}' has {} numbers; export it again", name, surface.size());
    Id value = objc_->send(result, "featureValueForName:", objc_->string(name));
    Id array = value ? objc_->send(value, "multiArrayValue") : nullptr;
    if (!array) fail("a Core ML prediction left out '{}'; use another device", name);
    surface.read(array, numbers);
  }
}

}  // namespace pd::ane

#include "backends/coreml/ane/core_ml_package.h"

#include "backends/coreml/ane/compiled_model.h"

namespace pd::ane {
namespace {

template <class Arrays>
void check_arrays(const Arrays& given, const std::map<std::string, Surface>& surfaces) {
  for (const auto& [name, surface] : surfaces) {
    const auto found = given.find(name);
    if (found == given.end() || found->second.size() != surface.size()) {
      fail("the package needs an array '{}' of {} numbers; export it again", name, surface.size());
    }
  }
  for (const auto& entry : given) {
    if (!surfaces.contains(entry.first)) {
      fail("the package has no array '{}'; export it again", entry.first);
    }
  }
}

}  // namespace

CoreMlPackage::CoreMlPackage(std::shared_ptr<const ObjC> objc, const std::filesystem::path& package)
    : objc_(std::move(objc)),
      features_(objc_->adopt(nullptr)),
      options_(objc_->adopt(nullptr)),
      model_(objc_->adopt(nullptr)) {
  const Pool pool(*objc_);
  model_ = load_compiled(*objc_, package);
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

Id CoreMlPackage::run() {
  Id error = nullptr;
  Id result = objc_->send(model_.get(), "predictionFromFeatures:options:error:", features_.get(),
                          options_.get(), &error);
  if (!result) fail("a Core ML prediction failed: {}; use another device", objc_->describe(error));
  return result;
}

void CoreMlPackage::predict(const coreml::Inputs& inputs, const coreml::Outputs& outputs) {
  check_arrays(inputs, inputs_);
  check_arrays(outputs, outputs_);
  const Pool pool(*objc_);
  for (auto& [name, surface] : inputs_) surface.write(inputs.at(name));
  Id result = run();
  // A backing is only a request, so what counts is the array that came back.
  for (const auto& [name, surface] : outputs_) {
    Id value = objc_->send(result, "featureValueForName:", objc_->string(name));
    Id array = value ? objc_->send(value, "multiArrayValue") : nullptr;
    if (!array) fail("a Core ML prediction left out '{}'; use another device", name);
    surface.read(array, outputs.at(name));
  }
}

void CoreMlPackage::rehearse() {
  const Pool pool(*objc_);
  run();
}

}  // namespace pd::ane

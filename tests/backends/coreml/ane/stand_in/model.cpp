// MLModel and what goes in and out of it. A compiled model is a copy of its package, and the
// simulator runs it.

#include "backends/coreml/ane/stand_in/model.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <utility>

#include "backends/coreml/ane/stand_in/arrays.h"
#include "backends/coreml/arrays.h"
#include "backends/coreml/package/reader.h"
#include "backends/coreml/sim/simulator.h"

namespace pd::stand_in {
namespace {

namespace fs = std::filesystem;

constexpr long kCpuOnly = 0;
constexpr long kCpuAndNeuralEngine = 3;

struct Model {
  std::vector<coreml::Variable> inputs;
  std::vector<coreml::Variable> outputs;
  std::shared_ptr<coreml::LoadedPackage> package;
  int calls = 0;
};

std::vector<long> lengths(const coreml::Variable& variable) {
  return {variable.type.shape.begin(), variable.type.shape.end()};
}

Id failure(Id* error, const std::string& description) {
  if (error) *error = make_error(description);
  return nullptr;
}

void set_compute_units(Id self, Sel, long units) { object(self).state = units; }

void set_function(Id self, Sel, Id name) {
  object(name, "NSString");
  release(std::exchange(object(self).held["functionName"], retain(name)));
}

void compile_now(const std::string& package, Block& handler) {
  std::string temporary = fs::temp_directory_path() / "pd-stand-in-XXXXXX";
  Id url = nullptr;
  Id error = nullptr;
  try {
    if (!::mkdtemp(temporary.data())) throw std::runtime_error("no temporary folder");
    const coreml::Package read(package);
    coreml::make_simulator(1)->load(package, read.functions().front().name);
    fs::copy(package, temporary + "/model.mlmodelc", fs::copy_options::recursive);
    url = make_url(temporary + "/model.mlmodelc");
    ++tally().compiles;
  } catch (const std::exception& cause) {
    error = make_error(cause.what());
  }
  handler(url, error);
  fs::remove_all(temporary);
}

void compile(Id, Sel, Id url, Id block) {
  const std::string package = path_of(url);
  if (!package.ends_with(".mlpackage")) violation(package + " is not named as a package is");
  run_later([package, refuse = misbehave("compile"), handler = Block(block, "@@")]() mutable {
    refuse ? handler(Id{}, make_error("told to fail\nat compiling"))
           : compile_now(package, handler);
  });
}

Id describe(const std::vector<coreml::Variable>& features) {
  std::map<std::string, Id> descriptions;
  for (const coreml::Variable& feature : features) {
    Id constraint = make("MLMultiArrayConstraint", {}, {{"shape", make_numbers(lengths(feature))}});
    descriptions[feature.name] =
        make("MLFeatureDescription", {}, {{"multiArrayConstraint", constraint}});
  }
  return make_dictionary(descriptions);
}

long constraint_type(Id self, Sel) {
  object(self, "MLMultiArrayConstraint");
  return kFloat16;
}

Id load(Id, Sel, Id url, Id configuration, Id* error) {
  const std::string folder = compiled_folder(url, configuration);
  if (misbehave("load")) return failure(error, "told to fail at loading");
  const std::string function = function_in(configuration);
  if (fault("load:functions") && function != coreml::kOnlyFunction)
    return failure(error, ".functionName property must be nil unless the model type is ML Program");
  try {
    const coreml::Package package(folder);
    const Model model = {package.function(function).inputs, package.function(function).outputs,
                         coreml::make_simulator(1)->load(folder, function)};
    Id description = make("MLModelDescription", {},
                          {{"inputDescriptionsByName", describe(model.inputs)},
                           {"outputDescriptionsByName", describe(model.outputs)}});
    return make("MLModel", model, {{"modelDescription", description}});
  } catch (const std::exception& cause) {
    return failure(error, cause.what());
  }
}

Id feature_value(Id, Sel, Id array) {
  object(array, "MLMultiArray");
  return make("MLFeatureValue", {}, {{"multiArrayValue", array}});
}

Id init_with_dictionary(Id self, Sel, Id dictionary, Id*) {
  for (const auto& entry : entries_of(dictionary)) object(entry.second, "MLFeatureValue");
  return initialise(self, {}, entries_of(dictionary));
}

Id value_for_name(Id self, Sel, Id name) {
  const auto found = object(self).held.find(text_of(name));
  return found == object(self).held.end() ? nullptr : found->second;
}

void set_backings(Id self, Sel, Id dictionary) {
  for (const auto& entry : entries_of(dictionary)) object(entry.second, "MLMultiArray");
  for (const auto& entry : entries_of(dictionary)) retain(entry.second);
  for (const auto& old : std::exchange(object(self).held, entries_of(dictionary))) {
    release(old.second);
  }
}

// Of three turns, one uses the backing. The others spoil it and return another array.
Id deliver(const coreml::Variable& output, std::vector<std::uint16_t> numbers, Id backing,
           int turn) {
  if (fault("predict:misshapen")) return make_multi_array({std::ssize(numbers)}, false);
  if (fault("predict:wrong")) std::ranges::rotate(numbers, numbers.begin() + 1);
  Id array = backing;
  if (!backing || turn % 3 != 0) {
    if (backing) write_array(backing, std::vector(numbers.size(), kNan));
    array = make_multi_array(lengths(output), turn % 3 == 2);
  }
  ++(array == backing ? tally().backings_used : tally().backings_ignored);
  write_array(array, numbers);
  return array;
}

Id predict(Id self, Sel, Id provider, Id options, Id* error) {
  Model& model = state<Model>(self, "MLModel");
  const auto& features = object(provider, "MLDictionaryFeatureProvider").held;
  auto backings = object(options, "MLPredictionOptions").held;
  if (misbehave("predict")) return failure(error, "told to fail at predicting");

  std::map<std::string, std::vector<std::uint16_t>> numbers;
  for (const coreml::Variable& input : model.inputs) {
    if (!features.contains(input.name)) violation("the input " + input.name + " is missing");
    Id array = object(features.at(input.name)).held.at("multiArrayValue");
    if (shape_of(array) != lengths(input)) violation(input.name + " has the wrong shape");
    for (const auto& entry : backings) {
      if (entry.second == array) violation("an array is both an input and a backing");
    }
    test::write_input(*model.package, input, read_array(array));
  }
  coreml::Outputs outputs;
  for (const coreml::Variable& output : model.outputs) {
    if (Id backing = backings[output.name]; backing && shape_of(backing) != lengths(output)) {
      violation("the backing of " + output.name + " has the wrong shape");
    }
    numbers[output.name].resize(coreml::count_of(output.type.shape));
    outputs[output.name] = numbers[output.name];
  }
  model.package->predict(outputs);
  ++tally().predictions;

  std::map<std::string, Id> results;
  int turn = model.calls++;
  for (const coreml::Variable& output : model.outputs) {
    Id array = deliver(output, std::move(numbers[output.name]), backings[output.name], turn++);
    results[output.name] = feature_value(nullptr, nullptr, array);
  }
  if (fault("predict:missing")) results.erase(results.begin());
  return make("MLDictionaryFeatureProvider", {}, results);
}

}  // namespace

std::string compiled_folder(Id url, Id configuration) {
  const long* units = std::any_cast<long>(&object(configuration, "MLModelConfiguration").state);
  // Asking a virtual machine for the Neural Engine has hung.
  if (!units || *units != (fault("system:intel") ? kCpuOnly : kCpuAndNeuralEngine))
    violation("the compute units are not those that this system has, bar the GPU");
  std::string folder = path_of(url);
  if (!folder.ends_with(".mlmodelc")) violation(folder + " is not a compiled model");
  return folder;
}

std::string function_in(Id configuration) {
  const auto& held = object(configuration, "MLModelConfiguration").held;
  return held.contains("functionName") ? text_of(held.at("functionName")) : coreml::kOnlyFunction;
}

Methods model_methods() {
  return {{"-MLModelConfiguration init", method(init)},
          {"-MLModelConfiguration setComputeUnits:", method(set_compute_units)},
          {"-MLModelConfiguration setFunctionName:", method(set_function)},
          {"+MLModel compileModelAtURL:completionHandler:", method(compile)},
          {"+MLModel modelWithContentsOfURL:configuration:error:", method(load)},
          {"-MLModel modelDescription", method(property)},
          {"-MLModel predictionFromFeatures:options:error:", method(predict)},
          {"-MLModelDescription inputDescriptionsByName", method(property)},
          {"-MLModelDescription outputDescriptionsByName", method(property)},
          {"-MLFeatureDescription multiArrayConstraint", method(property)},
          {"-MLMultiArrayConstraint shape", method(property)},
          {"-MLMultiArrayConstraint dataType", method(constraint_type)},
          {"+MLFeatureValue featureValueWithMultiArray:", method(feature_value)},
          {"-MLFeatureValue multiArrayValue", method(property)},
          {"-MLDictionaryFeatureProvider initWithDictionary:error:", method(init_with_dictionary)},
          {"-MLDictionaryFeatureProvider featureValueForName:", method(value_for_name)},
          {"-MLPredictionOptions init", method(init)},
          {"-MLPredictionOptions setOutputBackings:", method(set_backings)}};
}

}  // namespace pd::stand_in

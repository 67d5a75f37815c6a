// One package through Core ML's calls, in this process.

#include <future>

#include "backends/coreml/ane/compiled_model.h"
#include "backends/coreml/ane/core_ml_package.h"
#include "backends/coreml/ane/fixture.h"
#include "backends/coreml/arrays.h"
#include "backends/coreml/export.h"
#include "backends/coreml/half.h"
#include "backends/coreml/package/format.h"
#include "backends/coreml/package/reader.h"
#include "backends/coreml/sim/simulator.h"
#include "base/random.h"
#include "support/models.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using Arrays = std::map<std::string, std::vector<std::uint16_t>>;

class CoreMlPackage : public StandInTest {
 protected:
  ane::CoreMlPackage load() const { return {objc, path, program.name}; }
  int compiles() const { return stand_in_counts().compiles - before.compiles; }

  Arrays random_arrays(const std::vector<coreml::Variable>& features, std::uint64_t seed) const {
    Arrays arrays;
    for (const coreml::Variable& feature : features) {
      auto& numbers = arrays[feature.name];
      numbers.resize(coreml::count_of(feature.type.shape));
      for (std::size_t i = 0; i < numbers.size(); ++i) {
        numbers[i] = coreml::to_half(random_unit(seed + 100 * arrays.size(), i) - 0.5F);
      }
    }
    return arrays;
  }

  Arrays predict(coreml::LoadedPackage& package, const Arrays& inputs) const {
    Arrays outputs = random_arrays(program.outputs, 0);
    coreml::Outputs views;
    for (auto& [name, numbers] : outputs) views[name] = numbers;
    for (const coreml::Variable& input : program.inputs)
      write_input(package, input, inputs.at(input.name));
    package.predict(views);
    return outputs;
  }

  void expect_as_simulated(coreml::LoadedPackage& package, std::uint64_t seed = 1) const {
    const Arrays inputs = random_arrays(program.inputs, seed);
    EXPECT_TRUE(predict(package, inputs) ==
                predict(*coreml::make_simulator(1)->load(path, program.name), inputs));
  }

  const std::shared_ptr<const ane::ObjC> objc =
      std::make_shared<ane::ObjC>(stand_in_options().runtime);
  const fs::path path = coreml::write_export(*family_model("mistral"),
                                             {.chunk = 32, .context = 200}, cache.path() / "export")
                            .packages.front();
  const coreml::Program program = coreml::Package(path).functions().back();
};

TEST_F(CoreMlPackage, GivesTheSimulatorsBitsWhateverTheStridesAndBackings) {
  ane::CoreMlPackage package = load();
  const stand_in::Counts loaded = stand_in_counts();
  for (const std::uint64_t seed : {1, 2, 3}) expect_as_simulated(package, seed);
  const stand_in::Counts now = stand_in_counts();
  EXPECT_GT(now.backings_used, loaded.backings_used);
  EXPECT_GT(now.backings_ignored, loaded.backings_ignored);
  EXPECT_EQ(now.surfaces, loaded.surfaces);
  EXPECT_EQ(now.objects, loaded.objects);
}

TEST_F(CoreMlPackage, CompilesOnceAmongManyLoads) {
  std::vector<std::future<void>> loads(4);
  for (auto& done : loads) done = std::async(std::launch::async, [&] { load().predict({}); });
  for (auto& done : loads) done.get();
  EXPECT_EQ(compiles(), 1);
}

TEST_F(CoreMlPackage, CompilesAgainWhatNoLongerLoads) {
  load();
  fs::resize_file(ane::compiled_path(*objc, path) / coreml::kModelFile, 100);
  ane::CoreMlPackage package = load();
  expect_as_simulated(package);
  EXPECT_EQ(compiles(), 2);
}

TEST_F(CoreMlPackage, AFaultInLoadingIsAnErrorAndLeavesNoHarm) {
  for (const auto& [fault, message] : std::map<std::string, std::string>{
           {"compile:fail", "told to fail at compiling"},
           {"compile:raise", "raised an exception in compileModelAtURL"},
           {"load:fail", "told to fail at loading"},
           {"load:raise", "raised an exception in modelWithContentsOfURL"},
           {"surface:fail", "cannot create an IOSurface"}}) {
    const StandInFault injected(fault);
    EXPECT_THAT(error_of([&] { load(); }), HasSubstr(message));
    stand_in_counts();
  }
  ane::CoreMlPackage package = load();
  expect_as_simulated(package);
}

TEST_F(CoreMlPackage, AFaultInPredictingIsAnErrorAndLeavesNoHarm) {
  ane::CoreMlPackage package = load();
  const Arrays inputs = random_arrays(program.inputs, 1);
  stand_in_counts();
  for (const auto& [fault, message] : std::map<std::string, std::string>{
           {"predict:fail", "told to fail at predicting"},
           {"predict:raise", "raised an exception in predictionFromFeatures"},
           {"predict:misshapen", "not f16 of shape"},
           {"predict:short", "leave its memory"},
           {"predict:missing", "left out"}}) {
    const StandInFault injected(fault);
    EXPECT_THAT(error_of([&] { predict(package, inputs); }), HasSubstr(message));
  }
  expect_as_simulated(package);
}

TEST_F(CoreMlPackage, RefusesArraysThatThePackageDoesNotDeclare) {
  ane::CoreMlPackage package = load();
  std::vector<coreml::Half> one(1);
  EXPECT_THAT(error_of([&] { package.write("extra", {0, 1}, one); }),
              HasSubstr("no array 'extra'"));
  EXPECT_THAT(error_of([&] { package.write("x", {0, 1}, one); }), HasSubstr("given 1 numbers"));
  EXPECT_THAT(error_of([&] { package.predict({{"hidden", one}}); }), HasSubstr("hidden"));
}

}  // namespace
}  // namespace pd::test

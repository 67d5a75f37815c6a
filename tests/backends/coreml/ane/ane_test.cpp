// The whole device against the stand-in: availability, the probe, placement and the KV check.

#include <atomic>
#include <future>
#include <nlohmann/json.hpp>

#include "backends/coreml/ane/energy.h"
#include "backends/coreml/ane/fixture.h"
#include "backends/reference/reference.h"
#include "base/json.h"
#include "base/system.h"
#include "device/compare.h"
#include "support/models.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Key;

class Ane : public StandInTest {
 protected:
  Ane() {
    options.reports.info = [this](const std::string& line) {
      probes += line.starts_with("Compiling");
    };
    options.reports.warn = [this](const std::string& line) { warnings.push_back(line); };
    ane.placement = [this](const AnePlacement& placement) { placements.push_back(placement); };
    ane.check_against = make_reference_backend();
  }

  DeviceInfo device() const { return make_ane_backend(options, ane)->devices().front(); }
  std::unique_ptr<Runner> load() const { return make_ane_backend(options, ane)->load(model, {}); }
  int predictions() const { return stand_in_counts().predictions - before.predictions; }

  std::string load_error(const std::string& fault = "") const {
    stand_in_counts();
    const StandInFault injected(fault);
    return error_of([&] { load(); });
  }

  void load_with(const std::string& fault) const {
    stand_in_counts();
    const StandInFault injected(fault);
    load();
  }

  // The one file or folder in the cache whose name ends so.
  fs::path cached(const std::string& ending) const {
    for (const auto& entry : fs::recursive_directory_iterator(cache.path())) {
      if (entry.path().string().ends_with(ending)) return entry.path();
    }
    ADD_FAILURE() << "the cache has no " << ending;
    return cache.path() / "missing";
  }

  std::shared_ptr<Model> model = family_model("mistral");
  CoreMlOptions options = {.shape = {.chunk = 32, .context = 96, .layers_per_package = 3},
                           .cache = cache.path()};
  AneOptions ane = stand_in_options();
  std::atomic<int> probes = 0;
  std::vector<std::string> warnings;
  std::vector<AnePlacement> placements;
};

TEST_F(Ane, SaysThatItIsAStandIn) {
  EXPECT_TRUE(device().available);
  EXPECT_EQ(device().name, "ane");
  EXPECT_THAT(device().detail, AllOf(HasSubstr("stand-in"), HasSubstr("not a Neural Engine")));
  EXPECT_FALSE(make_ane_backend(options, ane)->decodes());
}

TEST_F(Ane, SaysWhyItIsUnavailable) {
  EXPECT_THAT(load_error("system:intel"), HasSubstr("finds no Neural Engine"));
  EXPECT_THAT(load_error("system:13"), HasSubstr("needs macOS 14"));
  ane.probe_program = cache.path() / "pd-ane-probe";
  EXPECT_THAT(load_error(), HasSubstr("pd-ane-probe is missing"));
  EXPECT_TRUE(device().wasted);
  ane.runtime = cache.path() / "none.so";
  EXPECT_FALSE(device().available);
  EXPECT_THAT(device().detail, HasSubstr("cannot open the stand-in"));
}

TEST_F(Ane, AsksTheSystemItselfByDefault) {
  ane.runtime.clear();
#ifdef __APPLE__
  EXPECT_THAT(device().detail, HasSubstr("Neural Engine"));
#else
  EXPECT_FALSE(device().available);
  EXPECT_THAT(device().detail, HasSubstr("needs a Mac"));
#endif
}

TEST_F(Ane, AgreesWithReferenceOverSeveralChunksAndPackages) {
  options.shape.layers_per_package = 2;
  const auto reference = make_reference_backend()->load(model, {});
  const std::vector<Token> prompt = random_tokens(1, 77, model->spec.vocab);
  const int layers = model->spec.layer_count();
  const Disagreement difference = compare(trace_prompt(*load(), *reference, 1, layers, prompt),
                                          trace_prompt(*reference, *reference, 2, layers, prompt));
  EXPECT_LT(difference.worst_kv(), 0.01);
  EXPECT_LT(difference.logprob, 0.03);
  EXPECT_EQ(probes, 2);
  EXPECT_THAT(warnings, IsEmpty());
  ASSERT_EQ(placements.size(), 1);
  EXPECT_EQ(placements[0].summary(), "100% Neural Engine, 0% GPU, 0% CPU");
}

TEST_F(Ane, ProbesAndChecksOnceAndRemembersThePlacement) {
  int steps = 0;
  options.reports.step = [&](const PrefillStatistics&) { ++steps; };
  load_with("plan:mixed");
  EXPECT_EQ(predictions(), 2);
  EXPECT_EQ(steps, 0);
  EXPECT_EQ(stand_in_counts().compiles, before.compiles) << "the child's work is used";

  const auto runner = load();
  EXPECT_EQ(probes, 1);
  EXPECT_EQ(predictions(), 2);
  ASSERT_EQ(placements.size(), 2);
  const AnePlacement& kept = placements[1];
  EXPECT_EQ(kept.summary(), placements[0].summary());
  EXPECT_THAT(kept.ops_elsewhere, ElementsAre(Key("softmax"), Key("tanh")));
  EXPECT_GT(kept.gpu, 0);
  EXPECT_GT(kept.cpu, 0);
  EXPECT_NEAR(kept.neural_engine + kept.gpu + kept.cpu, 1, 1e-9);

  runner->open(1, std::nullopt);
  EXPECT_TRUE(run_item(*runner, {0, model->spec.layer_count()}, {.seq = 1, .tokens = {5, 6}}).ok());
  EXPECT_EQ(steps, 1);
}

TEST_F(Ane, ProbesAndChecksAgainOnAnotherSystem) {
  load_with("system:14.0");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("need macOS 14.4")));
  load();
  EXPECT_EQ(probes, 2);
  EXPECT_EQ(predictions(), 4);
  EXPECT_EQ(placements.back().neural_engine, 1);
}

TEST_F(Ane, ProbesAgainIfTheVerdictIsDamaged) {
  load();
  fs::resize_file(cached("verdict.json"), 40);
  load();
  EXPECT_EQ(probes, 2);
}

TEST_F(Ane, ProbesOnceAmongLoadsAtTheSameTime) {
  ane.placement = [](const AnePlacement&) {};
  std::vector<std::future<void>> loads(3);
  for (auto& done : loads) done = std::async(std::launch::async, [&] { load(); });
  for (auto& done : loads) done.get();
  EXPECT_EQ(probes, 1);
}

TEST_F(Ane, WarnsOnEveryLoadOfWorkThatLeavesTheNeuralEngine) {
  load_with("plan:cpu");
  load();
  const auto warning = AllOf(HasSubstr("0% Neural Engine, 0% GPU, 100% CPU"), HasSubstr(" conv"));
  EXPECT_THAT(warnings, ElementsAre(warning, warning));
}

TEST_F(Ane, WorksWithoutAPlan) {
  for (const char* fault : {"plan:fail", "plan:raise", "plan:crash"}) {
    load_with(fault);
    EXPECT_THAT(placements.back().unknown, HasSubstr("Core ML")) << fault;
    EXPECT_THAT(warnings.back(), HasSubstr("cannot tell"));
    fs::remove_all(cached(".probe"));
  }
}

TEST_F(Ane, RemembersACrashOrAKillUntilToldToForget) {
  for (const auto& [fault, message] : std::map<std::string, std::string>{
           {"compile:crash", "while compiling and loading"},
           {"load:crash", "Core ML crashed"},
           {"predict:crash", "while running"},
           {"predict:kill", "after printing: ANECCompile() FAILED"}}) {
    const std::string error = load_error(fault);
    EXPECT_THAT(error, AllOf(HasSubstr(message), HasSubstr(cached(".probe").string())));
    EXPECT_EQ(load_error(), error);
    fs::remove_all(cached(".probe"));
  }
  EXPECT_EQ(probes, 4);
  EXPECT_NE(load(), nullptr);
}

TEST_F(Ane, RefusesAPackageThatLoadsThoughItsCompileFailed) {
  const std::string error = load_error("load:uncompiled");
  EXPECT_THAT(error, HasSubstr("the Neural Engine's compiler refused"));
  EXPECT_EQ(load_error(), error);
}

TEST_F(Ane, TriesEveryCapacityAtFirstAndLoadsTheLargerWhenNeeded) {
  options.shape.context = 200;
  const auto runner = load();
  EXPECT_EQ(probes, 2);
  const int surfaces = stand_in_counts().surfaces;
  runner->open(1, std::nullopt);
  const Item item = {.seq = 1, .tokens = random_tokens(1, 150, model->spec.vocab)};
  EXPECT_EQ(run_item(*runner, {0, model->spec.layer_count()}, item).error, "");
  EXPECT_GT(stand_in_counts().surfaces, surfaces);
  EXPECT_EQ(probes, 2);
}

TEST_F(Ane, HasOneCapacityWhereTheSystemTakesNoMore) {
  options.shape.context = 200;
  load_with("system:14.0");
  EXPECT_EQ(read_json_object(cached("export.json"))["pasts"], Json::array({224}));
  warnings.clear();
  load_with("load:functions");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("--macos 14")));
  options.shape.weights = ExportOptions::Weights::kPalette4;
  EXPECT_THAT(load_error("system:14.0"), HasSubstr("palette4 need macOS 15"));
}

TEST_F(Ane, RunsOnTheCpuAloneWhereThereIsNoNeuralEngine) {
  ane.cpu_only = true;
  load_with("system:intel");
  EXPECT_THAT(warnings, IsEmpty());
}

// The model only claims to be this large.
TEST_F(Ane, RefusesAModelWhoseSecondCopyDoesNotFit) {
  const auto backend = make_ane_backend(options, ane);
  EXPECT_EQ(backend->obstacle(*model, 0), "");
  LayerWeights layer = model->layers[0];
  constexpr int kWidth = 1'000'000;
  layer.mlp.gate.rows = layer.mlp.up.rows = layer.mlp.down.cols = kWidth;
  const std::size_t count = available_memory() * 3 / 4 / (3 * layer.mlp.up.bytes());
  model->spec.layers = std::vector(count, LayerSpec{model->spec.attention(0), MlpSpec{kWidth}});
  model->layers.assign(count, layer);
  EXPECT_THAT(backend->obstacle(*model, 0),
              HasSubstr("beside the decoder's " + format_bytes(model->bytes())));
  EXPECT_TRUE(fs::is_empty(cache.path()));
}

TEST_F(Ane, MeasuresEnergyWhereTheSystemCountsIt) {
  EnergyMeter meter(ane.runtime);
  EXPECT_FALSE(meter.take());
  const Joules used = meter.take().value_or(Joules());
  EXPECT_NEAR(used.neural_engine, 2, 1e-9);
  EXPECT_NEAR(used.gpu, 1, 1e-9);
  EXPECT_NEAR(used.cpu, 1, 1e-9);
  const StandInFault injected("energy:fail");
  EnergyMeter without(ane.runtime);
  EXPECT_FALSE(without.take() || without.take());
}

TEST_F(Ane, RemembersAHangUntilTheDeadlineIsLonger) {
  // A busy machine may not even start the child in time, which is not remembered.
  std::string error;
  for (ane.probe_deadline = 250ms; ane.probe_deadline < 1min; ane.probe_deadline *= 2) {
    error = load_error("load:hang");
    if (!error.starts_with("pd-ane-probe hung")) break;
  }
  EXPECT_THAT(error, AllOf(HasSubstr("Core ML hung"), HasSubstr("while compiling and loading")));
  EXPECT_EQ(load_error(), error);
  ane.probe_deadline = 5min;
  EXPECT_NE(load(), nullptr);
}

TEST_F(Ane, DoesNotRememberAnErrorThatCoreMlReports) {
  for (const char* fault : {"compile:fail", "load:fail", "predict:fail"}) {
    EXPECT_THAT(load_error(fault), HasSubstr("told to fail")) << fault;
  }
  EXPECT_NE(load(), nullptr);
}

TEST_F(Ane, BlamesAProbeThatCannotStart) {
  ane.probe_program = cache.write("probe", "#!/bin/sh\necho no such library\nexit 127\n");
  fs::permissions(ane.probe_program, fs::perms::owner_all);
  EXPECT_THAT(load_error(), AllOf(HasSubstr("pd-ane-probe exited with status 127"),
                                  HasSubstr("no such library")));
}

TEST_F(Ane, RefusesWrongNumbersAndRemembersThat) {
  const std::string error = load_error("predict:wrong");
  EXPECT_THAT(error, HasSubstr("KV differs from that of reference"));
  EXPECT_EQ(load_error(), error);
  fs::remove(cached("kv-check.stand-in.json"));
  EXPECT_NE(load(), nullptr);
}

TEST_F(Ane, PassesTheCheckWithInt8WeightsAndHeadByHead) {
  options.shape.weights = ExportOptions::Weights::kInt8;
  options.shape.attention = ExportOptions::Attention::kHeadByHead;
  load();
  EXPECT_EQ(predictions(), 2);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Ane, WarnsAndChecksLaterIfTheCheckCannotRun) {
  load_with("predict:missing");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("could not be checked against reference")));
  EXPECT_THAT(load_error("predict:wrong"), HasSubstr("KV differs"));
}

TEST_F(Ane, AFailedPredictionFailsOnlyItsItem) {
  const auto runner = load();
  const Range layers = {0, model->spec.layer_count()};
  runner->open(1, std::nullopt);
  {
    const StandInFault injected("predict:fail");
    EXPECT_THAT(run_item(*runner, layers, {.seq = 1, .tokens = {5, 6}}).error,
                HasSubstr("told to fail"));
  }
  runner->truncate(1, 0);
  EXPECT_TRUE(run_item(*runner, layers, {.seq = 1, .tokens = {5, 6}}).ok());
}

}  // namespace
}  // namespace pd::test

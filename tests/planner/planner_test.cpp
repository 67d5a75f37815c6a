#include "planner/planner.h"

#include <ctime>
#include <numeric>

#include "backends/reference/reference.h"
#include "base/files.h"
#include "planner/calibrate.h"
#include "planner/gain.h"
#include "planner/profile_store.h"
#include "support/models.h"
#include "support/specs.h"
#include "support/support.h"

namespace pd::planner {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

const ModelSpec kTinyLlama = test::plain_spec({.vocab = 32000,
                                               .hidden = 2048,
                                               .intermediate = 5632,
                                               .layers = 22,
                                               .heads = 32,
                                               .kv_heads = 4,
                                               .head_dim = 64});
constexpr Capacity kPlain = {.context = 4096, .step_tokens = 4096};

Device device(const std::string& name, double token_ms, double step_ms = 0, double answer_ms = 1) {
  return {name, kPlain, {{step_ms, token_ms}, {answer_ms, 0}}};
}

Situation situation_of(std::vector<Device> devices, int prompt_tokens) {
  return {.layers = kTinyLlama.layer_count(),
          .retention = Retention(kTinyLlama),
          .cores = 8,
          .devices = std::move(devices),
          .prompt_tokens = prompt_tokens};
}

std::string chosen(const Situation& situation) {
  return name_of(choose(situation).plan(), situation);
}

// Projections from other people's figures, for TinyLlama in f16. The Neural Engine takes 34 ms for
// each call of 128 tokens, and decode runs at 163 tok/s. A GPU's prefill is its peak TFLOP/s
// over 1.94 GFLOP a token: Apple gives 2.6 for the M1, and 27.2 for the M2 Ultra.
Situation mac(double gpu_tflop_s, int prompt_tokens) {
  Device ane = device("ane", 34.0 / 128);
  ane.capacity = {.context = 2048, .step_tokens = 2048, .layer_group = 4, .chunk = 128};
  return situation_of({device("mlx", 1.94 / gpu_tflop_s, 1e3 / 163, 1e3 / 163), ane},
                      prompt_tokens);
}

TEST(Plan, CountsStatesAndWindows) {
  ModelSpec spec = test::plain_spec({.layers = 3, .kv_heads = 1, .head_dim = 2});
  spec.attention(0).window = 128;
  spec.layers[1].mixer = ShortConvSpec{{.channels = 1000, .taps = 2}};
  const Situation now = {.retention = Retention(spec), .checkpoints = {64, 512, 4096}};
  EXPECT_EQ(handed_bytes(now, {64, 1024}), 960 * 8 + 2 * 128 * 8 + 2 * 4000);

  // Past the window, a token's attention costs no more as it gets further in.
  const Cost cost = {.token_ms = 0, .position_ms = 1, .windowed = {.share = 1, .window = 128}};
  EXPECT_NEAR(cost.of({5000, 5100}, kPlain), 100 * 128, 1e-6);
}

TEST(Plan, WhereTheNeuralEngineIsFaster) {
  EXPECT_EQ(chosen(mac(2.6, 16)), "mlx");  // 6 + 12 ms, against 34 + 6

  const Plan one_call = choose(mac(2.6, 129)).plan();
  EXPECT_THAT(one_call.shares, ElementsAre(Share{1, {0, 128}}, Share{0, {128, 129}}));
  EXPECT_NEAR(one_call.first_token_ms, 34 + 6.1 / 6, 0.1);  // it follows six packages

  // Twelve calls take 408 ms. The GPU's 512 tokens take 388, and a sixth of that is left by then.
  // The Neural Engine alone takes 550.
  const Plan both = choose(mac(2.6, 2048)).plan();
  EXPECT_THAT(both.shares, ElementsAre(Share{1, {0, 12 * 128}}, Share{0, {12 * 128, 2048}}));
  EXPECT_NEAR(both.first_token_ms, 408 + 388 / 6.0, 1);
}

TEST(Plan, WhereTheNeuralEngineIsSlower) {
  EXPECT_EQ(chosen(mac(27.2, 129)), "mlx");  // 15 ms, less than one call
  EXPECT_EQ(chosen(mac(27.2, 400)), "mlx");  // 35 ms

  // Alone, the GPU takes 152 ms. With three calls beside it, 6 + 119 ms from a sixth of 102 on.
  const Plan both = choose(mac(27.2, 2048)).plan();
  EXPECT_THAT(both.shares, ElementsAre(Share{1, {0, 3 * 128}}, Share{0, {3 * 128, 2048}}));
  EXPECT_NEAR(both.first_token_ms, 142, 1);
}

TEST(Gain, CountsTheWholeAnswer) {
  EXPECT_EQ(name_gain({152, 11}, {93, 7}, 8), "no gain");
  EXPECT_EQ(name_gain({50, 11}, {100, 7}, 8), "a gain");  // 127 ms against 149
  EXPECT_EQ(name_gain({50, 11}, {100, 7}, 100), "a gain on the first token, lost in decode");
  EXPECT_EQ(name_gain({50, 11}, {100, 0}, 100), "a gain");
  EXPECT_EQ(name_gain({150, 5}, {100, 7}, 100), "a gain in decode only");
  EXPECT_EQ(name_gain({95, 7}, {100, 7}, 100), "no clear gain");
  EXPECT_EQ(name_gain({95, 11}, {100, 7}, 100), "no gain");

  const Speed alone = speed_alone(device("a", 2, 10, 5), 40, 100, 8);
  EXPECT_DOUBLE_EQ(alone.first_token_ms, 10 + 2 * 60);
  EXPECT_DOUBLE_EQ(alone.token_ms, 5);
}

TEST(Gain, DoubtsAnEstimateThatTheSameDeviceHasJustBeaten) {
  EXPECT_FALSE(seems_too_slow({65, 8}, {150, 12}, true));
  EXPECT_TRUE(seems_too_slow({200, 13}, {150, 12}, true));
  EXPECT_FALSE(seems_too_slow({200, 8}, {20, 8}, false));  // another machine may well be faster
  EXPECT_TRUE(seems_too_slow({200, 13}, {20, 8}, false));
  EXPECT_FALSE(seems_too_slow({200, 13}, {20, 0}, false));
}

TEST(Gain, SaysWhyAHelperIsLeftOut) {
  Situation now = situation_of({device("here", 1), device("far", 1, 500)}, 2);
  EXPECT_EQ(why_unused(now, 1), "about 499 ms slower");  // shared, 501 ms against 2
  now.devices[1].measured = false;
  EXPECT_EQ(why_unused(now, 1), "not measured yet");
  now.named = {kDecoder};
  EXPECT_EQ(why_unused(now, 1), "--prefill names who reads");
  now.prompt_tokens = 1;
  EXPECT_EQ(why_unused(now, 1), "too little of the prompt was left to read");
  now.devices[1].obstacle = "it is away";
  EXPECT_EQ(why_unused(now, 1), "it is away");
}

TEST(Plan, TheCutAllowsForAttention) {
  Situation twins = situation_of({device("b", 1), device("a", 1)}, 1000);
  twins.layers = 1000;
  EXPECT_NEAR(choose(twins).plan().shares[0].tokens.end, 500, 2);
  for (Device& one : twins.devices) one.rates.read = {0, 0, 1};
  EXPECT_NEAR(choose(twins).plan().shares[0].tokens.end, 1000 / std::sqrt(2), 2);
}

TEST(Plan, RunnersOnTheSameCoresGainNothingBySharing) {
  Situation twins = situation_of({device("b", 1), device("a", 1)}, 1000);
  for (Device& one : twins.devices) one.host_threads = 4;
  EXPECT_EQ(chosen(twins), "a+b");
  for (Device& one : twins.devices) one.host_threads = 8;
  EXPECT_EQ(chosen(twins), "b");
}

TEST(Plan, ASecondCopyMustFitAndPayForItsLoading) {
  Situation now = situation_of({device("cpu", 10), device("gpu", 0.01)}, 100);
  now.devices[1].load_ms = 2000;
  now.devices[1].weight_bytes = 1 << 30;
  EXPECT_EQ(chosen(now), "cpu");
  now.prompt_tokens = 300;
  EXPECT_EQ(chosen(now), "gpu");
  now.devices[1].free_bytes = 1 << 30;
  EXPECT_EQ(chosen(now), "cpu");
  EXPECT_THAT(choose(now).options[1].obstacle, HasSubstr("second copy"));
}

TEST(Plan, AWorkerPaysByItsLinkAndItsCache) {
  Situation now = situation_of({device("cpu", 10), device("box", 0.1, 1)}, 2000);
  Device& box = now.devices[1];
  box.capacity.holds_kv = false;
  EXPECT_EQ(chosen(now), "box");
  box.rates.link_bytes_a_ms = now.retention.position_bytes() / 10.0;  // as fast as the CPU reads
  EXPECT_EQ(chosen(now), "box+cpu");

  box.rates.link_bytes_a_ms = INFINITY;
  now.devices[0].held = 1990;
  EXPECT_EQ(chosen(now), "cpu");  // the worker would read all 2,000
  box.held = 1990;
  EXPECT_THAT(choose(now).plan().shares,
              ElementsAre(Share{1, {1990, 1999}}, Share{0, {1999, 2000}}));
  box.obstacle = "it is away";
  EXPECT_EQ(chosen(now), "cpu");
}

TEST(Plan, QueuesAndRunningAnswersCount) {
  Situation now = situation_of({device("decoder", 1), device("helper", 2)}, 500);
  for (Device& one : now.devices) one.host_threads = now.cores;
  EXPECT_EQ(chosen(now), "decoder");
  now.answers = 4;
  EXPECT_EQ(chosen(now), "helper");
  now.devices[1].queued_tokens = 5000;
  EXPECT_EQ(chosen(now), "decoder");
}

TEST(Plan, NamedDevicesReadHoweverLittleThereIs) {
  Situation now = situation_of({device("decoder", 1), device("slow", 1000)}, 3);
  now.named = {1, 0};
  EXPECT_THAT(choose(now).plan().shares, ElementsAre(Share{1, {0, 1}}, Share{0, {1, 3}}));
  now.named = {0, 1};
  EXPECT_THAT(choose(now).plan().shares,
              ElementsAre(Share{0, {0, 1}}, Share{1, {1, 2}}, Share{0, {2, 3}}));
  now.prompt_tokens = 1;
  EXPECT_THAT(choose(now).plan().shares, ElementsAre(Share{0, {0, 1}}));
}

Profile profile_of(const Cost& cost) {
  Profile profile = {.capacity = {.context = 4096, .step_tokens = 256}};
  for (const Range tokens : {Range{0, 16}, {0, 64}, {1000, 1064}, {0, 256}}) {
    profile.add_read({tokens, cost.of(tokens, profile.capacity)});
  }
  return profile;
}

TEST(Profile, AFewShortSamplesPredictALongPrompt) {
  for (const Cost cost : {Cost{50, 5, 0.002}, {1.1, 0.0024, 1.4e-6}, {0, 20, 0.02}}) {
    const Profile profile = profile_of(cost);
    const double truth = cost.of({0, 2048}, profile.capacity);
    EXPECT_NEAR(fit(profile, kTinyLlama).read.of({0, 2048}, profile.capacity), truth, 0.05 * truth);
  }
}

TEST(Profile, ATimeThatDoesNotGrowIsRefused) {
  Profile lazy = {.reads = {{{0, 10}, 0.45}, {{0, 512}, 0.46}}};
  EXPECT_THAT(test::error_of([&] { check_plausible(lazy, kTinyLlama); }),
              HasSubstr("unfinished work"));
  lazy.reads.back().ms = 2.5;
  EXPECT_NO_THROW(check_plausible(lazy, kTinyLlama));
}

TEST(Planner, LearnsThatAWorkerHasSlowedDown) {
  const auto worker = std::make_shared<Profile>(profile_of({0, 1, 0}));
  const auto decoder = std::make_shared<Profile>(profile_of({0, 10, 0}));
  Planner planner(
      kTinyLlama,
      {{"cpu", decoder->capacity, 1024, decoder}, {"box", worker->capacity, 1024, worker}}, {});
  EXPECT_EQ(chosen(planner.situation(256)), "box");
  for (int request = 0; request < 40; ++request) {
    const Situation now = planner.situation(257 >> (request % 5));
    const Plan plan = choose(now).plan();
    std::vector<double> busy_ms;
    busy_ms.reserve(plan.shares.size());
    for (const auto [index, tokens] : plan.shares)
      busy_ms.push_back(tokens.size() * (index ? 40 : 10));
    planner.learn(now, plan, {busy_ms, 0, std::reduce(busy_ms.begin(), busy_ms.end())});
  }
  EXPECT_EQ(chosen(planner.situation(256)), "cpu");
}

// A worker that reads a token in 1 ms, and a CPU that takes 10.
Planner planner_with_worker() {
  const auto decoder = std::make_shared<Profile>(profile_of({0, 10, 0}));
  const auto worker = std::make_shared<Profile>(profile_of({0, 1, 0}));
  worker->capacity.holds_kv = false;
  worker->link_bytes_a_ms = 100.0 * kTinyLlama.position_bytes();
  return {kTinyLlama,
          {{"cpu", decoder->capacity, 0, decoder}, {"box", worker->capacity, 0, worker}},
          {1}};
}

TEST(Planner, AWorkerThatHadThePromptFromAnotherClientIsNoFasterForIt) {
  Planner planner = planner_with_worker();
  const Situation now = planner.situation(1001);
  const Plan plan = choose(now).plan();
  for (int request = 0; request < 5; ++request) {
    planner.learn(now, plan, {{100, 10}, 0, 110, RemoteTiming{900, 100}});
  }
  EXPECT_NEAR(choose(planner.situation(1001)).plan().first_token_ms, 1010, 100);
}

TEST(Planner, TellsASlowLinkFromASlowWorker) {
  Planner planner = planner_with_worker();
  for (int request = 0; request < 10; ++request) {
    const Situation now = planner.situation(1001);
    planner.learn(now, choose(now).plan(), {{5000, 10}, 0, 5010, RemoteTiming{0, 1000}});
  }
  const Rates rates = planner.situation(1).devices[1].rates;
  EXPECT_NEAR(rates.read.of({0, 1000}, kPlain), 1000, 50);
  EXPECT_NEAR(1000.0 * kTinyLlama.position_bytes() / rates.link_bytes_a_ms, 5000, 50);
}

TEST(Planner, AnUnmeasuredWorkerGetsOnePromptToShowItsSpeed) {
  const auto decoder = std::make_shared<Profile>(profile_of({0, 10, 0}));
  const auto worker = std::make_shared<Profile>(Profile{kPlain});
  Planner planner(kTinyLlama, {{"cpu", kPlain, 1024, decoder}, {"box", kPlain, 1024, worker}}, {});
  EXPECT_EQ(chosen(planner.situation(8)), "cpu");
  const Situation now = planner.situation(100);
  ASSERT_EQ(chosen(now), "box");
  planner.learn(now, choose(now).plan(), {{5000, 10}, 0, 5010});
  EXPECT_EQ(chosen(planner.situation(100)), "cpu");
}

TEST(Calibrate, MeasuresAWholeModelOrASliceAndLeavesNothingBehind) {
  const std::shared_ptr<const Model> model = test::family_model(test::kFamilies[0]);
  for (const int layers : {model->spec.layer_count(), 1}) {
    const auto loaded = layers == 1 ? slice_of(model, 2) : model;
    const auto runner = make_reference_backend()->load(loaded, {});
    const std::size_t free = runner->free_kv_bytes();
    const Profile profile = calibrate(*runner, model->spec, {300ms, layers, layers > 1});
    EXPECT_FALSE(profile.reads.empty());
    EXPECT_EQ(profile.answers.empty(), layers == 1);
    EXPECT_EQ(runner->free_kv_bytes(), free);
  }
}

TEST(ProfileStore, KeepsOtherDevicesAndForgetsWhatIsStaleOrDamaged) {
  const test::TempDir dir;
  const std::filesystem::path file = dir.path() / "new/profiles.json";
  Profile remote = profile_of({1, 1, 0});
  remote.capacity.holds_kv = false;
  remote.measured_at = std::time(nullptr) - 3600;
  write_profiles(file, {{"a", profile_of({1, 2, 0})}, {"stale", remote}});
  write_profiles(file, {{"b", profile_of({1, 3, 0})}});
  const Profiles read = read_profiles(file);
  ASSERT_THAT(read, ElementsAre(testing::Key("a"), testing::Key("b")));
  EXPECT_EQ(read.at("a").reads[2].tokens, (Range{1000, 1064}));
  EXPECT_EQ(read.at("a").reads[2].ms, 129);

  const std::string text = read_file(file);
  for (const auto& [from, to] : {std::pair{"\"version\":1", "\"version\":2"},
                                 {"\"chunk\":1", "\"chunk\":0"},
                                 {"[0,16,", "[16,0,"},
                                 {"}}", ""}}) {
    write_file(file, std::string(text).replace(text.find(from), std::string_view(from).size(), to));
    EXPECT_TRUE(read_profiles(file).empty()) << to;
  }
}

}  // namespace
}  // namespace pd::planner

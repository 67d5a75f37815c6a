// Every (prefill, decode) pair of devices, on every family, against `reference`.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

#include "conformance/devices.h"
#include "conformance/faulty_runner.h"
#include "device/compare.h"
#include "scheduler/scheduler.h"
#include "support/answers.h"
#include "support/models.h"

namespace pd::test {
namespace {

using Fault = FaultyRunner::Fault;

// Two devices, and one family or else "" for all the plain ones.
using PairCase = std::tuple<std::tuple<Device, Device>, const char*>;

class Pair : public testing::TestWithParam<PairCase> {
 protected:
  void SetUp() override {
    for (const Device& device : {prefill_device, decode_device}) {
      if (!device.unavailable().empty()) GTEST_SKIP() << device.unavailable();
    }
    if (const std::string one = std::get<1>(GetParam()); !one.empty()) families = {one};
    model = steady_model(families.front());
    for (const Device& device : {prefill_device, decode_device}) {
      if (!device.refusal(*model).empty()) GTEST_SKIP() << device.refusal(*model);
    }
  }

  void for_each_family(const std::function<void()>& check) {
    for (const std::string& family : families) {
      SCOPED_TRACE(family);
      model = steady_model(family);
      layers = model->spec.layer_count();
      check();
    }
  }

  std::vector<Token> tokens(int seed, int count) const {
    return random_tokens(seed, count, model->spec.vocab);
  }

  void expect_close(const Trace& trace, const Truth& truth, int length) const {
    const Disagreement found = compare(trace, {truth.kv_before(length), truth.logits[length - 1]});
    EXPECT_LE(found.worst_kv(), tolerance.kv) << length << " tokens";
    EXPECT_LE(found.logprob, tolerance.logprob) << length << " tokens";
  }

  // Each step of the answer must agree with `reference` reading the same tokens.
  void expect_close(std::vector<Token> prompt, const Collected& answer, int fallbacks = 0) const {
    ASSERT_EQ(answer.outcome.error, "");
    EXPECT_THAT(answer.outcome.notes, testing::SizeIs(fallbacks));
    std::size_t position = prompt.size() - 1;
    for (const Token token : answer.ids()) prompt.push_back(token);
    const Truth truth(model, prompt);
    for (const OutputToken& token : answer.tokens) {
      const std::vector<float> expected = log_softmax(truth.logits[position++]);
      EXPECT_EQ(token.id, token.top.at(0).id);
      for (const auto [id, logprob] : token.top)
        EXPECT_NEAR(logprob, expected[id], tolerance.logprob);
    }
  }

  Scheduler make_scheduler(std::vector<int> readers = {1}, Fault fault = Fault::kNone) const {
    return scheduler_of(
        model->spec, std::move(readers), {},
        std::make_unique<Worker>("decode", [&] { return decode_device.load(model); }),
        std::make_unique<Worker>("prefill", [&] {
          return std::make_unique<FaultyRunner>(prefill_device.load(model), fault);
        }));
  }

  // The prefill device goes first, and also second if it can take KV in.
  std::vector<std::vector<int>> sharing_orders() const {
    if (prefill_device.backend->name() == "remote") return {{1, 0}};
    return {{1, 0}, {0, 1}};
  }

  const Device prefill_device = std::get<0>(std::get<0>(GetParam()));
  const Device decode_device = std::get<1>(std::get<0>(GetParam()));
  std::vector<std::string> families{kFamilies.begin(), kFamilies.end()};
  Tolerance tolerance = {
      std::max(prefill_device.tolerance.kv, decode_device.tolerance.kv),
      std::max(prefill_device.tolerance.logprob, decode_device.tolerance.logprob)};
  std::shared_ptr<const Model> model;
  int layers = 0;
};

// Pages hold 64 positions and steps 80; the prefill device gets all but the last token.
TEST_P(Pair, PromptsAroundPageAndChunkEdges) {
  for_each_family([&] {
    const auto prefill = prefill_device.load(model);
    const auto decode = decode_device.load(model);
    const std::vector<Token> prompt = tokens(1, 162);
    const Truth truth(model, prompt);
    for (const int length : {1, 2, 3, 64, 65, 66, 80, 81, 82, 162}) {
      expect_close(trace_prompt(*prefill, *decode, 1, layers, std::span(prompt).first(length)),
                   truth, length);
      decode->close(1);
    }
  });
}

TEST_P(Pair, TruncatesWhatItWasHanded) {
  for_each_family([&] {
    const auto prefill = prefill_device.load(model);
    const auto decode = decode_device.load(model);
    std::vector<Token> sequence = tokens(2, 90);
    const Positions checkpoints = {9, 64, 70};
    prefill->open(1, std::nullopt);
    decode->open(1, std::nullopt);
    decode->set_checkpoints(1, checkpoints);
    for (const int end : {9, 64, 70, 90}) {
      const int start = decode->length(1);
      const auto hand_over = [&](const KvSlab& slab) { EXPECT_TRUE(decode->import_kv(1, slab)); };
      run_alone(*prefill, layers,
                {.seq = 1,
                 .start = start,
                 .tokens = {sequence.begin() + start, sequence.begin() + end},
                 .tee = hand_over});
    }
    for (const int kept : {70, 64, 9, 0}) {
      decode->truncate(1, kept);
      const std::vector<Token> more = tokens(kept, 5);
      sequence.resize(kept);
      sequence.insert(sequence.end(), more.begin(), more.end());
      Trace trace;
      trace.logits =
          run_item(*decode, {0, layers},
                   {.seq = 1, .start = kept, .tokens = more, .outputs = 1, .want_logits = true})
              .logits;
      ASSERT_EQ(decode->length(1), kept + 5);
      trace.kv = kv_at(*decode, 1, kept + 5);
      expect_close(trace, Truth(model, sequence), kept + 5);
    }
  });
}

TEST_P(Pair, AnswersARaggedBatch) {
  for_each_family([&] {
    Scheduler scheduler = make_scheduler();
    const std::array lengths = {1, 61, 2, 100, 7, 30};
    std::vector<Scheduler::Events> running;
    running.reserve(lengths.size());
    for (const int length : lengths) {
      running.push_back(scheduler.submit(
          {.prompt = tokens(length, length), .max_tokens = 4 + length % 7, .logprobs = 5}));
    }
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      const int length = lengths[i];
      const Collected answer = collect(running[i]);
      std::vector<PlanPart> plan = {{"prefill", {0, length - 1}}, {"decode", {length - 1, length}}};
      if (length == 1) plan.erase(plan.begin());
      EXPECT_EQ(answer.outcome.plan, plan);
      EXPECT_EQ(answer.tokens.size(), 4 + length % 7);
      expect_close(tokens(length, length), answer);
    }
  });
}

// The first answer's KV goes back to the prefill device, and only the new turn's comes forward.
TEST_P(Pair, ContinuesAConversation) {
  for_each_family([&] {
    Scheduler scheduler = make_scheduler();
    Request request = {.prompt = tokens(3, 60), .max_tokens = 8, .logprobs = 5, .keep_kv = true};
    for (const Token token : collect(scheduler.submit(request)).ids())
      request.prompt.push_back(token);
    for (const Token token : tokens(4, 12)) request.prompt.push_back(token);
    const Collected answer = collect(scheduler.submit(request));
    const std::vector<PlanPart> plan = {
        {"cache", {0, 67}}, {"prefill", {67, 79}}, {"decode", {79, 80}}};
    EXPECT_EQ(answer.outcome.plan, plan);
    expect_close(request.prompt, answer);
  });
}

// Both devices read the prompt at once, one a layer group behind the other. Each part is longer
// than a step, and the second prompt goes on from the first.
TEST_P(Pair, SharesAPromptLayerByLayer) {
  for_each_family([&] {
    for (const std::vector<int>& order : sharing_orders()) {
      Scheduler scheduler = make_scheduler(order);
      const std::vector<Token> prompt = tokens(5, 190);
      for (const int length : {7, 190}) {
        const Request request = {.prompt = {prompt.begin(), prompt.begin() + length},
                                 .max_tokens = 2,
                                 .logprobs = 5,
                                 .keep_kv = true};
        const Collected answer = collect(scheduler.submit(request));
        expect_close(request.prompt, answer);
        // A state is not worth a checkpoint so near the start.
        const bool goes_on = length > 7 && model->spec.state_bytes() == 0;
        const auto ran = std::span(answer.outcome.plan).subspan(goes_on ? 1 : 0);
        ASSERT_GE(ran.size(), 2);
        for (const int i : {0, 1}) EXPECT_EQ(ran[i].device, order[i] == 0 ? "decode" : "prefill");
      }
    }
  });
}

TEST_P(Pair, RecomputesWhenADeviceFailsWhileSharing) {
  for (const std::vector<int>& order : sharing_orders()) {
    for (const Fault fault : {Fault::kLosesKv, Fault::kFails}) {
      const Request request = {.prompt = tokens(6, 180), .max_tokens = 3, .logprobs = 5};
      const Collected answer = collect(make_scheduler(order, fault).submit(request));
      expect_close(request.prompt, answer, 1);
      EXPECT_THAT(answer.outcome.plan, testing::ElementsAre(PlanPart{"decode", {0, 180}}));
    }
  }
}

// Neither reader decodes: the simulator follows the prefill device, and takes over if that fails.
TEST_P(Pair, SharesWithADeviceThatOnlyPrefills) {
  if (decode_device.name != "cpu") GTEST_SKIP() << "one decode device is enough";
  const std::vector<Device> devices = all_devices();
  const Device& follower = *std::ranges::find(devices, "ane_sim", &Device::name);
  if (!follower.refusal(*model).empty()) GTEST_SKIP() << follower.refusal(*model);
  tolerance.logprob = std::max(tolerance.logprob, follower.tolerance.logprob);
  for (const Fault fault : {Fault::kNone, Fault::kFails}) {
    const auto first = [&] {
      return std::make_unique<FaultyRunner>(prefill_device.load(model), fault);
    };
    const Request request = {.prompt = tokens(7, 180), .max_tokens = 3, .logprobs = 5};
    const Collected answer = collect(
        scheduler_of(model->spec, {1, 2}, {},
                     std::make_unique<Worker>("decode", [&] { return decode_device.load(model); }),
                     std::make_unique<Worker>("first", first),
                     std::make_unique<Worker>("second", [&] { return follower.load(model); }))
            .submit(request));
    expect_close(request.prompt, answer, fault == Fault::kNone ? 0 : 1);
    ASSERT_EQ(answer.outcome.plan.size(), fault == Fault::kNone ? 3 : 2);
    EXPECT_EQ(answer.outcome.plan.end()[-2].device, "second");
  }
}

std::vector<const char*> families_with_features() {
  std::vector<const char*> all(kFeatureFamilies.begin(), kFeatureFamilies.end());
  all.insert(all.end(), kHybridFamilies.begin(), kHybridFamilies.end());
  return all;
}

std::string case_name(const testing::TestParamInfo<PairCase>& test) {
  const auto& [pair, family] = test.param;
  const auto& [prefill, decode] = pair;
  return prefill.name + "_to_" + decode.name + (*family ? std::string("_on_") + family : "");
}

INSTANTIATE_TEST_SUITE_P(All, Pair,
                         testing::Combine(testing::ValuesIn(all_pairs()), testing::Values("")),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Features, Pair,
                         testing::Combine(testing::ValuesIn(feature_pairs()),
                                          testing::ValuesIn(families_with_features())),
                         case_name);

}  // namespace
}  // namespace pd::test

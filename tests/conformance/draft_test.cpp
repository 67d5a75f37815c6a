// Drafts on each device that decodes: they may change nothing but the time.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "conformance/devices.h"
#include "device/compare.h"
#include "scheduler/drafts/model_drafter.h"
#include "support/answers.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

// Plain, windows, shared KV, experts, each kind of state, and latent attention.
constexpr std::array kDraftFamilies = {"qwen3", "gemma3",  "gemma4_edge", "qwen3_moe",
                                       "lfm2",  "qwen3_5", "nemotron_h",  "glm4_moe_lite"};

// Knows the answers, and gets every `wrong`th token wrong. With 0 it throws.
class Cheat : public Drafter {
 public:
  Cheat(std::vector<std::vector<Token>> texts, int wrong)
      : texts_(std::move(texts)), wrong_(wrong) {}

  bool wants_hidden() const override { return false; }
  double round_cost() const override { return 0; }
  std::vector<Draft> propose(std::span<const DraftRequest> requests) override {
    if (wrong_ == 0) fail("the drafter caught fire");
    std::vector<Draft> drafts;
    for (const DraftRequest& request : requests) {
      const std::vector<Token>& text = *std::ranges::max_element(
          texts_, {}, [&](const auto& one) { return common_length(one, request.tokens); });
      Draft& draft = drafts.emplace_back();
      for (std::size_t at = request.tokens.size(); at < text.size(); ++at)
        draft.push_back({at % wrong_ == 0 ? (text[at] + 1) % 200 : text[at], ground_of_model(1)});
    }
    return drafts;
  }

 private:
  std::vector<std::vector<Token>> texts_;
  int wrong_;
};

// After a multiple of four come the next three tokens. Otherwise it wants a multiple of four.
class RunsOfFour : public TokenGuide {
 public:
  explicit RunsOfFour(int vocab) : vocab_(vocab) {}

  std::vector<std::uint32_t> allowed() override {
    std::vector<std::uint32_t> mask(ceil_div(vocab_, 32));
    for (Token token = 0; token < 200; ++token) {
      if (allows(token)) mask[token / 32] |= 1U << token % 32;
    }
    return mask;
  }
  void accept(Token token) override {
    if (!allows(token)) fail("the guide was not obeyed");
    last_ = token;
  }
  std::shared_ptr<TokenGuide> clone() const override { return std::make_shared<RunsOfFour>(*this); }
  std::vector<Token> forced() override {
    std::vector<Token> tokens;
    for (Token token = last_ + 1; token % 4 != 0; ++token) tokens.push_back(token);
    return tokens;
  }

 private:
  bool allows(Token token) const { return last_ % 4 == 3 ? token % 4 == 0 : token == last_ + 1; }

  int vocab_;
  Token last_ = 3;
};

class Drafts : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!device.unavailable().empty()) GTEST_SKIP() << device.unavailable();
  }

  void for_each_family(const std::function<void()>& check) {
    for (const char* family : kDraftFamilies) {
      SCOPED_TRACE(family);
      model = steady_model(family);
      can = device.load(model)->capacity().drafts;
      check();
    }
  }

  std::unique_ptr<Worker> load(const char* name, const std::shared_ptr<const Model>& which) const {
    return std::make_unique<Worker>(name, [&] { return device.load(which); });
  }

  // Each passes the end of a page, and a checkpoint of its answer.
  Request request(int variant) const {
    Request one = {.prompt = random_tokens(variant, 50, 200),
                   .max_tokens = 26,
                   .logprobs = 2,
                   .keep_kv = true};
    if (variant % 2 == 1)
      one.sampling = {.repeat_penalty = 1.3F, .temperature = 0.8F, .top_k = 20, .seed = 5};
    if (variant == 2) one.frequency_penalty = 0.5F;
    if (variant == 3) one.guide = std::make_shared<RunsOfFour>(model->spec.vocab);
    return one;
  }

  // All at once, and then each goes on from the cache for a second turn.
  std::vector<Collected> answers(Drafters drafters, Range variants, bool split = false) const {
    drafters.as_if_free = true;
    std::vector<std::unique_ptr<Worker>> workers;
    std::vector<planner::Planner::Member> members;
    for (int i = 0; i <= split; ++i) {
      workers.push_back(load(i == 0 ? "decode" : "prefill", model));
      members.push_back({workers.back()->name(), workers.back()->capacity(), 1});
    }
    Scheduler scheduler(
        std::move(workers), {model->spec, std::move(members), {split ? 1 : 0}}, {}, [] {},
        std::move(drafters));
    std::vector<Scheduler::Events> running;
    for (int variant = variants.begin; variant < variants.end; ++variant)
      running.push_back(scheduler.submit(request(variant)));
    std::vector<Collected> all;
    all.reserve(running.size() + 1);
    for (const Scheduler::Events& events : running) all.push_back(collect(events));

    Request next = request(variants.begin);
    std::ranges::copy(all.front().ids(), std::back_inserter(next.prompt));
    next.max_tokens = 3;
    all.push_back(collect(scheduler.submit(next)));
    EXPECT_GE(all.back().outcome.cached_tokens(), std::ssize(next.prompt) - 1);
    return all;
  }

  // Where rounding depends on the batch, the two may part, but only where the logits agree so well
  // that nothing but a near tie can have done it.
  void expect_same(const std::vector<Collected>& found, const std::vector<Collected>& plain) const {
    const bool exact = can.exact && can.step_tokens > 8;
    const double limit = exact ? 0 : 2 * device.tolerance.logprob;
    bool has_parted = false;
    for (std::size_t i = 0; i < plain.size() - has_parted; ++i) {
      ASSERT_EQ(found[i].outcome.error, "");
      ASSERT_EQ(found[i].tokens.size(), plain[i].tokens.size());
      for (std::size_t at = 0; at < plain[i].tokens.size(); ++at) {
        const OutputToken& ours = found[i].tokens[at];
        const OutputToken& theirs = plain[i].tokens[at];
        for (int rank = 0; rank < 2; ++rank)
          ASSERT_NEAR(ours.top[rank].logprob, theirs.top[rank].logprob, limit) << i << " at " << at;
        if (ours.id == theirs.id) continue;
        ASSERT_FALSE(exact) << i << " at " << at;
        if (i == 0) {
          EXPECT_NEAR(theirs.top[0].logprob, theirs.top[1].logprob, limit) << "no tie at " << at;
        }
        has_parted |= i == 0;
        break;
      }
    }
  }

  std::shared_ptr<Drafter> cheat(const std::vector<Collected>& plain, int wrong) const {
    std::vector<std::vector<Token>> texts;
    for (int variant = 0; variant + 1 < std::ssize(plain); ++variant) {
      std::ranges::copy(plain[variant].ids(),
                        std::back_inserter(texts.emplace_back(request(variant).prompt)));
    }
    return std::make_shared<Cheat>(std::move(texts), wrong);
  }

  const Device device = GetParam();
  std::shared_ptr<const Model> model;
  Capacity::Drafts can;
};

TEST_P(Drafts, ASequenceGoesOnFromBeforeAnyGuess) {
  for_each_family([&] {
    constexpr int kDraft = 4;
    // A window gives a page back within the draft.
    const int window = Retention(model->spec).window(0);
    const int start = kPageTokens + window - 3;
    const Range layers = {0, model->spec.layer_count()};
    const std::vector<Token> text = random_tokens(1, start + kDraft + 2, model->spec.vocab);
    const Truth truth(model, text);
    const auto runner = device.load(model, {.threads = 3, .step_tokens = 256});
    runner->open(0, std::nullopt);
    ASSERT_EQ(run_item(*runner, layers, {.tokens = {text.begin(), text.begin() + start}}).error,
              "");

    for (int kept = 0; kept <= kDraft; ++kept) {
      runner->open(1, Prefix{0, start});
      Item item = {.seq = 1, .start = start, .outputs = 1 + kDraft, .draft = kDraft};
      for (int i = 0; i <= kDraft; ++i) item.tokens.push_back(i <= kept ? text[start + i] : 7);
      ASSERT_EQ(run_item(*runner, layers, item).error, "");
      const int end = start + 1 + kept;
      ASSERT_EQ(runner->resumable(1, end), end);
      runner->truncate(1, end);
      const ItemResult next = run_item(
          *runner, layers,
          {.seq = 1, .start = end, .tokens = {text[end]}, .outputs = 1, .want_logits = true});
      ASSERT_EQ(next.error, "");
      EXPECT_LE(logprob_difference(next.logits, truth.logits[end]), device.tolerance.logprob)
          << kept;
      runner->close(1);
    }
  });
}

TEST_P(Drafts, ChangeNoTokenOfABatchAfterASplit) {
  for_each_family([&] {
    const std::vector<Collected> plain = answers({}, {0, 4});
    const auto drafted = answers({.forced = true, .model = cheat(plain, 5)}, {0, 4}, true);
    expect_same(drafted, plain);
    int accepted = 0;
    for (int i = 0; i < 4; ++i) {
      accepted += drafted[i].outcome.accepted;
      EXPECT_THAT(drafted[i].outcome.notes, testing::IsEmpty());
    }
    EXPECT_GT(accepted, 10);
  });
}

TEST_P(Drafts, AWrongOrFailingDrafterChangesNothing) {
  model = steady_model("gemma3");
  can = device.load(model)->capacity().drafts;
  const std::vector<Collected> plain = answers({}, {0, 1});
  const auto wrong = answers({.model = cheat(plain, 1)}, {0, 1});
  expect_same(wrong, plain);
  EXPECT_GT(wrong.front().outcome.drafted, 10);
  const auto failing = answers({.model = cheat(plain, 0)}, {0, 1});
  expect_same(failing, plain);
  EXPECT_THAT(failing.front().outcome.notes,
              testing::ElementsAre(testing::HasSubstr("caught fire")));
}

TEST_P(Drafts, ForcedTokensAndRepeatsAreDrafted) {
  model = steady_model("qwen3");
  can = device.load(model)->capacity().drafts;
  const auto drafted = answers({.lookup = true, .forced = true}, {3, 4});
  expect_same(drafted, answers({}, {3, 4}));
  EXPECT_GE(drafted.front().outcome.accepted, 15);

  // A lone answer repeats in every bit, drafts and all.
  const auto again = answers({.lookup = true, .forced = true}, {3, 4});
  EXPECT_EQ(again.front().outcome.drafted, drafted.front().outcome.drafted);
  for (std::size_t at = 0; at < again.front().tokens.size(); ++at)
    EXPECT_EQ(again.front().tokens[at].logprob, drafted.front().tokens[at].logprob);
}

// The model drafts for itself, and so draws what it will draw, unless a penalty is kept from it.
TEST_P(Drafts, ADraftModelDrawsWithTheSameSeed) {
  for (const char* family : {"gemma3", "qwen3_5"}) {
    model = steady_model(family);
    can = device.load(model)->capacity().drafts;
    const auto drafted =
        answers({.model = make_model_drafter(load("draft", model), *model, *model)}, {0, 3});
    expect_same(drafted, answers({}, {0, 3}));
    for (int i = 0; i < 2; ++i) {
      EXPECT_GT(drafted[i].outcome.accepted, 0.7 * drafted[i].outcome.drafted) << family << i;
      EXPECT_THAT(drafted[i].outcome.notes, testing::IsEmpty());
    }
    EXPECT_THAT(drafted[2].outcome.notes, testing::IsEmpty());
  }
}

TEST_P(Drafts, APredictionHeadChangesNoToken) {
  const std::filesystem::path folder = fixture("families/qwen3_5");
  model = load_model(folder, read_config(folder),
                     {.random = true, .prediction_head = WeightOptions::Head::kWanted});
  can = device.load(model)->capacity().drafts;
  const auto head = prediction_head_of(model);
  const auto drafted =
      answers({.model = make_model_drafter(load("head", head), *head, *model)}, {0, 2});
  expect_same(drafted, answers({}, {0, 2}));
  EXPECT_GT(drafted[0].outcome.drafted + drafted[1].outcome.drafted, 10);
  EXPECT_THAT(drafted[0].outcome.notes, testing::IsEmpty());
}

std::vector<Device> drafting_devices() {
  std::vector<Device> devices = decode_devices();
  std::erase_if(devices, [](const Device& one) {
    return one.variant && one.name.starts_with("cpu") && !one.name.starts_with("cpu_and");
  });
  return devices;
}

INSTANTIATE_TEST_SUITE_P(All, Drafts, testing::ValuesIn(drafting_devices()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace pd::test

#include "scheduler/scheduler.h"

#include <future>
#include <random>

#include "device/kv_pages.h"
#include "scheduler/fake_runner.h"
#include "support/answers.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::unique_ptr<Worker> worker_on(const std::string& name, FakeDevice* device) {
  if (!device) return nullptr;
  return std::make_unique<Worker>(name, [&] { return std::make_unique<FakeRunner>(*device); });
}

Scheduler scheduler_on(FakeDevice& decode, FakeDevice* prefill = nullptr,
                       const SchedulerLimits& limits = {}) {
  return scheduler_of(kFakeSpec, {prefill ? 1 : 0}, limits, worker_on("decode", &decode),
                      worker_on("prefill", prefill));
}

Request request_of(int length, int max_tokens, int variant = 0) {
  Request request = {.max_tokens = max_tokens};
  for (int i = 0; i < length; ++i) request.prompt.push_back(i < 10 ? i : i + variant);
  return request;
}

// Allows the tokens that follow its last one, or 0, by a multiple of seven and one more.
class CountingGuide : public TokenGuide {
 public:
  std::vector<std::uint32_t> allowed() override {
    std::vector<std::uint32_t> mask(ceil_div(kFakeVocab, 32));
    for (int token = (last_ + 1) % 7; token < kFakeVocab; token += 7)
      mask[token / 32] |= 1U << token % 32;
    return mask;
  }
  void accept(Token token) override {
    if (token % 7 != (last_ + 1) % 7) fail("the guide was not obeyed");
    last_ = token;
  }
  std::shared_ptr<TokenGuide> clone() const override {
    return std::make_shared<CountingGuide>(*this);
  }

 private:
  Token last_ = 0;
};

// What a request gets with a sound device to itself.
std::vector<Token> alone(Request request) {
  FakeDevice device;
  if (request.guide) request.guide = std::make_shared<CountingGuide>();
  return collect(scheduler_on(device).submit(request)).ids();
}

TEST(Scheduler, SplitRunsEachTokenOnceAndGivesTheSameAnswer) {
  FakeDevice decode;
  FakeDevice prefill;
  const Collected answer = collect(scheduler_on(decode, &prefill).submit(request_of(50, 7)));
  EXPECT_EQ(answer.ids(), alone(request_of(50, 7)));
  EXPECT_THAT(answer.outcome.plan,
              ElementsAre(PlanPart{"prefill", {0, 49}}, PlanPart{"decode", {49, 50}}));
  EXPECT_EQ(answer.outcome.finish, Finish::kLength);
  EXPECT_EQ(answer.outcome.kv_bytes, 49 * kFakeLayers * 16);
  EXPECT_EQ(prefill.tokens_run, 49);
  EXPECT_EQ(decode.tokens_run, 7);
}

TEST(Scheduler, AnyEosEndsTheAnswer) {
  Request request = request_of(5, 20);
  const std::vector<Token> all = alone(request);
  request.eos = {all[9], all[3]};
  EXPECT_EQ(alone(request), std::vector(all.begin(), all.begin() + 4));
}

TEST(Scheduler, ContextEndsAnAnswerAndRefusesAPrompt) {
  FakeDevice device = {.context = 128};
  Scheduler scheduler = scheduler_on(device);
  EXPECT_EQ(collect(scheduler.submit(request_of(120, 50))).tokens.size(), 8);
  EXPECT_EQ(collect(scheduler.submit(request_of(128, 50))).tokens.size(), 1);
  EXPECT_THAT(error_of([&] { scheduler.submit(request_of(200, 1)); }),
              HasSubstr("200 tokens and the context holds 128"));
  EXPECT_THAT(error_of([&] { scheduler.submit(request_of(0, 1)); }), HasSubstr("empty"));
}

TEST(Scheduler, TokensPastThePrefillContextGoToDecode) {
  FakeDevice decode;
  FakeDevice prefill = {.context = 20};
  const Collected answer = collect(scheduler_on(decode, &prefill).submit(request_of(50, 3)));
  EXPECT_THAT(answer.outcome.plan,
              ElementsAre(PlanPart{"prefill", {0, 20}}, PlanPart{"decode", {20, 50}}));
  EXPECT_EQ(answer.ids(), alone(request_of(50, 3)));
}

TEST(Scheduler, ALostLayerIsRecomputedAndReported) {
  FakeDevice decode;
  FakeDevice prefill = {.loses_slab = [count = 0]() mutable { return ++count == kFakeLayers + 2; }};
  const Collected answer = collect(scheduler_on(decode, &prefill).submit(request_of(60, 5)));
  EXPECT_THAT(answer.outcome.plan,
              ElementsAre(PlanPart{"prefill", {0, 16}}, PlanPart{"decode", {16, 60}}));
  EXPECT_THAT(answer.outcome.notes, ElementsAre(HasSubstr("from token 16")));
  EXPECT_EQ(answer.ids(), alone(request_of(60, 5)));
}

TEST(Scheduler, ADecodeFaultOrTooLittleMemoryFailsTheRequest) {
  FakeDevice broken = {.step_fails = [] { return true; }};
  EXPECT_THAT(collect(scheduler_on(broken).submit(request_of(5, 5))).outcome.error,
              HasSubstr("fire"));
  FakeDevice small = {.positions = 30};
  EXPECT_THAT(collect(scheduler_on(small).submit(request_of(20, 50))).outcome.error,
              HasSubstr("out of memory"));
}

TEST(Scheduler, DecodesWhilePrefillIsBusyAndCancelDropsQueuedWork) {
  std::promise<void> entered;
  std::promise<void> release;
  FakeDevice decode;
  FakeDevice prefill = {.step_fails = [&, first = true]() mutable {
    if (std::exchange(first, false)) {
      entered.set_value();
      release.get_future().wait();
    }
    return false;
  }};
  {
    Scheduler scheduler = scheduler_on(decode, &prefill);
    const Scheduler::Events stuck = scheduler.submit(request_of(150, 5));
    entered.get_future().wait();
    EXPECT_EQ(collect(scheduler.submit(request_of(1, 30))).tokens.size(), 30);
    scheduler.cancel(stuck);
    EXPECT_EQ(collect(stuck).outcome.finish, Finish::kCancelled);
    release.set_value();
  }
  EXPECT_EQ(prefill.tokens_run, 16);
}

TEST(Scheduler, BatchesRequests) {
  std::promise<void> release;
  FakeDevice device = {.step_fails = [ready = release.get_future().share()] {
    ready.wait();
    return false;
  }};
  Scheduler scheduler = scheduler_on(device);
  std::vector<Scheduler::Events> running(8);
  for (Scheduler::Events& events : running) events = scheduler.submit(request_of(3, 40));
  release.set_value();
  for (const Scheduler::Events& events : running) collect(events);
  EXPECT_EQ(device.widest_batch, 8);
}

TEST(Scheduler, AGuideSteersEveryToken) {
  Request request = request_of(20, 30);
  request.guide = std::make_shared<CountingGuide>();
  const std::vector<Token> ids = alone(request);
  ASSERT_EQ(ids.size(), 30);
  for (int i = 0; i < 30; ++i) EXPECT_EQ(ids[i] % 7, (i + 1) % 7);
}

TEST(Scheduler, TheCacheKeepsTheLatestWithinItsBudget) {
  FakeDevice device;
  Scheduler scheduler =
      scheduler_on(device, nullptr, {.cache_bytes = 2 * kPageTokens * kFakePositionBytes});
  const auto cached = [&](int variant) {
    Request request = request_of(40, 1, variant);
    request.keep_kv = true;
    return collect(scheduler.submit(request)).outcome.cached_tokens();
  };
  EXPECT_THAT((std::array{cached(0), cached(1), cached(0), cached(2), cached(0), cached(1)}),
              ElementsAre(0, 10, 39, 10, 39, 10));
}

TEST(Scheduler, RequestsThatArriveTogetherReadTheirSharedPromptOnce) {
  std::promise<void> release;
  FakeDevice device = {.step_fails = [ready = release.get_future().share()] {
    ready.wait();
    return false;
  }};
  Scheduler scheduler = scheduler_on(device);
  Request request = request_of(150, 1);
  request.keep_kv = true;
  std::vector<Scheduler::Events> running(4);
  for (Scheduler::Events& events : running) events = scheduler.submit(request);
  release.set_value();
  for (const Scheduler::Events& events : running) EXPECT_EQ(collect(events).ids(), alone(request));
  EXPECT_LT(device.tokens_run, 150 + 3 * kPageTokens);
}

// Holds a device's first step back until it is opened.
class Gate {
 public:
  std::function<bool()> hook() {
    return [this] {
      if (!std::exchange(was_entered_, true)) entered_.set_value();
      is_open_.wait();
      return false;
    };
  }
  void await_entry() { entered_.get_future().wait(); }
  void open() { opened_.set_value(); }

 private:
  bool was_entered_ = false;
  std::promise<void> entered_, opened_;
  std::shared_future<void> is_open_ = opened_.get_future();
};

TEST(Scheduler, AShortPromptWaitsForLessThanOneStepOfALongOne) {
  Gate gate;
  int work_before = 0;  // in tokens times layers
  bool short_came = false;
  FakeDevice device = {.step_fails = gate.hook(), .on_step = [&](const Step& step) {
                         for (const Item& item : step.items) {
                           short_came |= item.outputs > 0;
                           if (!short_came) work_before += item.size() * step.layers.size();
                         }
                       }};
  {
    Scheduler scheduler = scheduler_on(device);
    const Scheduler::Events long_one = scheduler.submit(request_of(190, 1));
    gate.await_entry();
    const Scheduler::Events short_one = scheduler.submit(request_of(12, 1, 1));
    gate.open();
    EXPECT_EQ(collect(short_one).ids(), alone(request_of(12, 1, 1)));
    EXPECT_EQ(collect(long_one).ids(), alone(request_of(190, 1)));
  }
  EXPECT_LT(work_before, device.step_tokens * kFakeLayers);
}

TEST(Scheduler, APromptThatIsCancelledBetweenSlicesLetsTheNextOneIn) {
  Gate gate;
  FakeDevice device = {.step_fails = gate.hook()};
  Scheduler scheduler = scheduler_on(device);
  const Scheduler::Events first = scheduler.submit(request_of(190, 1));
  gate.await_entry();
  const Scheduler::Events second = scheduler.submit(request_of(190, 1));
  scheduler.cancel(first);
  collect(first);
  gate.open();
  EXPECT_EQ(collect(second).ids(), alone(request_of(190, 1)));
}

TEST(Scheduler, ShorterPromptsDoNotStarveTheOldest) {
  Gate gate;
  int run_before = 0;
  FakeDevice device = {.step_fails = gate.hook()};
  device.on_step = [&](const Step& step) {
    for (const Item& item : step.items) {
      if (item.end() == 30) run_before = device.tokens_run;
    }
  };
  {
    Scheduler scheduler = scheduler_on(device);
    std::vector<Scheduler::Events> running = {scheduler.submit(request_of(2, 1))};
    gate.await_entry();
    running.push_back(scheduler.submit(request_of(2, 1)));
    running.push_back(scheduler.submit(request_of(30, 1)));
    for (int i = 0; i < 13; ++i) running.push_back(scheduler.submit(request_of(20, 1)));
    gate.open();
    for (const Scheduler::Events& events : running) collect(events);
  }
  EXPECT_LT(run_before, 5 * 30);
}

TEST(Scheduler, AGroupGivesAPlaceUpAndLosesNothing) {
  Gate gate;
  FakeDevice device = {.step_fails = gate.hook()};
  Scheduler scheduler = scheduler_on(device, nullptr, {.parallel = 3});
  Request choice = request_of(5, 150);
  choice.group = 1;
  choice.keep_kv = true;
  std::vector<Scheduler::Events> choices(6);
  for (Scheduler::Events& events : choices) events = scheduler.submit(choice);
  while (scheduler.load().running < 3) std::this_thread::yield();
  const Scheduler::Events other = scheduler.submit(request_of(5, 1));
  gate.open();
  const Clock::time_point answered = collect(other).tokens.at(0).time;
  for (const Scheduler::Events& events : choices) {
    const Collected answer = collect(events);
    EXPECT_EQ(answer.ids(), alone(choice));
    EXPECT_LT(answered, answer.tokens.back().time);
    EXPECT_EQ(answer.outcome.plan.back().tokens.end, 5);
  }
}

TEST(Scheduler, GroupsTakeTurnsAtASinglePlace) {
  Gate gate;
  FakeDevice device = {.step_fails = gate.hook()};
  Scheduler scheduler = scheduler_on(device, nullptr, {.parallel = 1});
  Request choice = request_of(5, 3);
  choice.group = 1;
  std::vector<Scheduler::Events> choices(6);
  for (Scheduler::Events& events : choices) events = scheduler.submit(choice);
  const Scheduler::Events other = scheduler.submit(request_of(5, 1));
  gate.open();
  EXPECT_LT(collect(other).tokens.at(0).time, collect(choices[2]).tokens.at(0).time);
}

TEST(Scheduler, ASlowMaskHoldsUpOnlyItsOwnRequest) {
  struct StuckGuide : CountingGuide {
    void accept(Token token) override {
      hook();
      CountingGuide::accept(token);
    }
    std::function<bool()> hook;
  };
  Gate gate;
  FakeDevice device;
  Scheduler scheduler = scheduler_on(device);
  const auto stuck = std::make_shared<StuckGuide>();
  stuck->hook = gate.hook();
  Request request = request_of(5, 9);
  request.guide = stuck;
  const Scheduler::Events slow = scheduler.submit(request);
  gate.await_entry();
  request.guide = std::make_shared<CountingGuide>();
  EXPECT_EQ(collect(scheduler.submit(request)).ids(), alone(request));
  gate.open();
  EXPECT_EQ(collect(slow).ids(), alone(request));
}

TEST(Scheduler, RunningOutOfMemoryEvictsOnlyWhatIsNeeded) {
  FakeDevice device = {.positions = 200};
  Scheduler scheduler = scheduler_on(device, nullptr, {.cache_bytes = 1000 * kFakePositionBytes});
  const auto cached = [&](int length, int variant) {
    Request request = request_of(length, 1, variant);
    request.keep_kv = true;
    return collect(scheduler.submit(request)).outcome.cached_tokens();
  };
  for (const int variant : {0, 1, 2, 3}) cached(60, variant);
  EXPECT_EQ(cached(60, 2), 59);
  EXPECT_EQ(cached(60, 0), 10);
}

TEST(Scheduler, RequestsShareKvOnlyWithinASalt) {
  Gate gate;
  FakeDevice device = {.step_fails = gate.hook()};
  Scheduler scheduler = scheduler_on(device);
  const auto submit = [&](const char* salt) {
    Request request = request_of(150, 20);
    request.keep_kv = true;
    request.cache_salt = salt;
    return scheduler.submit(request);
  };
  const std::array together = {submit("a"), submit("b")};
  gate.open();
  for (const Scheduler::Events& events : together)
    EXPECT_EQ(collect(events).outcome.cached_tokens(), 0);
  for (const char* salt : {"a", "b"}) EXPECT_EQ(collect(submit(salt)).outcome.cached_tokens(), 149);
  EXPECT_EQ(collect(submit("")).outcome.cached_tokens(), 0);
}

TEST(Scheduler, ADevicesFaultIsKnownUntilItRunsAStep) {
  std::atomic<bool> broken = true;
  FakeDevice device = {.step_fails = [&] { return broken.load(); }};
  Scheduler scheduler = scheduler_on(device);
  EXPECT_EQ(scheduler.decoder_fault(), "");
  collect(scheduler.submit(request_of(5, 1)));
  EXPECT_THAT(scheduler.decoder_fault(), HasSubstr("fire"));
  broken = false;
  collect(scheduler.submit(request_of(5, 1)));
  EXPECT_EQ(scheduler.decoder_fault(), "");
}

// The first device cannot finish its last layer until the second has begun.
TEST(Scheduler, SharedPrefillRunsBothDevicesAtOnce) {
  std::promise<void> second_began;
  FakeDevice decode = {.step_fails = [&, first = true]() mutable {
    if (std::exchange(first, false)) second_began.set_value();
    return false;
  }};
  FakeDevice prefill = {.step_fails = [&, steps = 0]() mutable {
    if (++steps == 10) second_began.get_future().wait();
    return false;
  }};
  const Collected answer = collect(scheduler_of(kFakeSpec, {1, 0}, {}, worker_on("decode", &decode),
                                                worker_on("prefill", &prefill))
                                       .submit(request_of(100, 4)));
  EXPECT_EQ(answer.ids(), alone(request_of(100, 4)));
  EXPECT_THAT(answer.outcome.plan,
              ElementsAre(PlanPart{"prefill", {0, 50}}, PlanPart{"decode", {50, 100}}));
  EXPECT_EQ(prefill.tokens_run + decode.tokens_run, 103);
}

std::function<bool()> now_and_then(unsigned seed) {
  return [random = std::mt19937(seed)]() mutable { return random() % 40 == 0; };
}

// Arrivals, shared prefixes, cancels, tight memory and faults on the way between the runners, with
// every kind of plan.
TEST(Scheduler, EveryRequestGetsTheTokensItWouldGetAlone) {
  for (unsigned seed = 0; seed < 70; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    FakeDevice decode = {.positions = 100 + below(400),
                         .step_tokens = 2 + below(30),
                         .import_fails = now_and_then(seed)};
    FakeDevice prefill = {.positions = 40 + below(400),
                          .step_tokens = 1 + below(30),
                          .layer_group = 1 + below(3),
                          .step_fails = now_and_then(seed + 100),
                          .loses_slab = now_and_then(seed + 200)};
    FakeDevice third = {.context = 20 + below(100),
                        .layer_group = 1 + below(5),
                        .import_fails = now_and_then(seed + 300)};
    const std::vector<std::vector<int>> readers = {{0}, {1}, {1, 0}, {0, 1}, {1, 2}, {2, 1}, {}};
    const bool keep = seed % 2 == 0;
    const SchedulerLimits limits = {.parallel = 1 + below(20),
                                    .cache_bytes = below(300) * kFakePositionBytes};
    {
      Scheduler scheduler = scheduler_of(
          kFakeSpec, readers[seed % readers.size()], limits, worker_on("decode", &decode),
          worker_on("prefill", &prefill), worker_on("third", &third));
      std::vector<std::pair<Request, Scheduler::Events>> running;
      for (int i = 0; i < 25; ++i) {
        Request request = request_of(1 + below(60), 1 + below(40), below(3));
        request.sampling.seed = i;
        request.keep_kv = keep;
        request.group = below(3);
        if (below(4) == 0) request.guide = std::make_shared<CountingGuide>();
        if (below(4) == 0) request.frequency_penalty = 1;
        running.emplace_back(request, scheduler.submit(request));
        if (below(6) == 0) scheduler.cancel(running[below(i + 1)].second);
        if (below(4) == 0) std::this_thread::sleep_for(std::chrono::microseconds(below(500)));
      }
      for (const auto& [request, events] : running) {
        const Collected answer = collect(events);
        std::vector<Token> expected = alone(request);
        if (answer.outcome.finish == Finish::kCancelled) expected.resize(answer.tokens.size());
        ASSERT_EQ(answer.outcome.error, "");
        ASSERT_EQ(answer.ids(), expected);
      }
    }
    for (const FakeDevice* device : {&decode, &prefill, &third}) {
      EXPECT_LE(device->positions_left_held, keep ? *limits.cache_bytes / kFakePositionBytes : 0);
    }
  }
}

}  // namespace
}  // namespace pd::test

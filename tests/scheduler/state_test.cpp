// The scheduler with models that cannot go back to just any position.

#include <random>

#include "backends/reference/reference.h"
#include "scheduler/hash_runner.h"
#include "support/answers.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::ElementsAre;

constexpr int kWindow = 100;

ModelSpec spec_named(const std::string& name) {
  if (name == "hybrid") return hash_spec({kRecurrent, kRecurrent, 0, kRecurrent});
  if (name == "both") return hash_spec({30, kRecurrent, 0, kWindow});
  if (name == "only_windows") return hash_spec({kWindow, kWindow, kWindow});
  ModelSpec spec = hash_spec({20, 0, 20, kWindow, 20});
  spec.attention(3).kv_from = 0;  // whose KV must then outlast its own window
  return spec;
}

std::unique_ptr<Worker> hashing_worker(const std::string& name, const ModelSpec& spec,
                                       HashDevice* device) {
  if (!device) return nullptr;
  return std::make_unique<Worker>(name,
                                  [&] { return std::make_unique<HashRunner>(spec, *device); });
}

std::vector<Token> joined(std::vector<Token> start, const std::vector<Token>& more) {
  start.insert(start.end(), more.begin(), more.end());
  return start;
}

std::vector<Token> first_of(const std::vector<Token>& tokens, std::size_t count) {
  return {tokens.begin(), tokens.begin() + static_cast<int>(std::min(count, tokens.size()))};
}

// Random requests that go on from one another, some at a time. Each must get what `fresh` gives.
class Conversations {
 public:
  using Fresh = std::function<std::vector<Token>(const Request&)>;

  Conversations(unsigned seed, int vocab, int longest, Fresh fresh)
      : random_(seed), vocab_(vocab), longest_(longest), fresh_(std::move(fresh)) {}

  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
  int cached_tokens() const { return cached_tokens_; }

  void run(Scheduler& scheduler, int requests, std::size_t cache_bytes) {
    while (requests > 0) {
      std::vector<std::pair<Request, Scheduler::Events>> running;
      for (int left = 1 + below(4); left > 0; --left, --requests) {
        const Request request = next_request();
        running.emplace_back(request, scheduler.submit(request));
        if (below(3) == 0) std::this_thread::sleep_for(std::chrono::microseconds(below(300)));
        if (below(6) == 0) scheduler.cancel(running[below(running.size())].second);
      }
      for (const auto& [request, events] : running) {
        const Collected answer = collect(events);
        std::vector<Token> expected = fresh_(request);
        if (answer.outcome.finish == Finish::kCancelled) expected.resize(answer.tokens.size());
        ASSERT_EQ(answer.outcome.error, "");
        ASSERT_EQ(answer.ids(), expected);
        ASSERT_LE(scheduler.load().cache_bytes, cache_bytes);
        cached_tokens_ += answer.outcome.cached_tokens();
        texts_.push_back(joined(request.prompt, answer.ids()));
      }
    }
  }

 private:
  std::vector<Token> noise(int most) { return random_tokens(random_(), 1 + below(most), vocab_); }

  Request next_request() {
    std::vector<Token> text =
        texts_[texts_.size() - 1 - below(std::min<int>(std::ssize(texts_), 4))];
    const int kind = below(6);                           // 0 and 1 extend a text
    if (kind == 2) text.resize(below(text.size() + 1));  // a branch
    if (kind == 3) text.resize(text.size() - below(std::min<int>(std::ssize(text), 40) + 1));
    if (kind == 4 && !text.empty()) text[below(text.size())] = below(vocab_);  // an edit
    if (kind == 5 || std::ssize(text) > longest_) text.clear();

    Request request = {.prompt = first_of(joined(text, noise(longest_ / 3)), longest_),
                       .max_tokens = 1 + below(longest_ / 8)};
    request.sampling = {.temperature = 1, .seed = random_()};
    for (Token token = 0; token < vocab_ / 40; ++token) request.eos.push_back(token);
    request.keep_kv = below(8) > 0;
    request.group = below(3);
    request.by_layer = below(10) == 0;
    if (below(4) == 0) request.frequency_penalty = 1;  // so that no step is queued ahead
    for (int left = below(4); left > 0; --left) {
      request.checkpoint_hints.push_back(below(request.prompt.size() + 1));
    }
    return request;
  }

  std::mt19937 random_;
  int vocab_;
  int longest_;
  Fresh fresh_;
  std::vector<std::vector<Token>> texts_ = {{}};
  int cached_tokens_ = 0;
};

class Stateful : public testing::TestWithParam<const char*> {
 protected:
  Scheduler scheduler_with(std::vector<int> readers = {0}, const SchedulerLimits& limits = {}) {
    return scheduler_of(spec, std::move(readers), limits, hashing_worker("decode", spec, &decode),
                        hashing_worker("prefill", spec, &prefill),
                        hashing_worker("third", spec, &third));
  }

  std::vector<Token> fresh(const Request& request) const { return fresh_answer(spec, request); }

  Collected ask(Scheduler& scheduler, std::vector<Token> prompt, int max_tokens = 3,
                std::vector<Token> eos = {}) const {
    const Request request = {.prompt = std::move(prompt),
                             .max_tokens = max_tokens,
                             .eos = std::move(eos),
                             .keep_kv = true};
    Collected answer = collect(scheduler.submit(request));
    EXPECT_EQ(answer.ids(), fresh(request));
    EXPECT_THAT(answer.outcome.notes, testing::IsEmpty());
    return answer;
  }

  std::vector<Token> text(int seed, int count) const {
    return random_tokens(seed, count, spec.vocab);
  }

  const ModelSpec spec = spec_named(GetParam());
  const Retention retention{spec};
  HashDevice decode, prefill, third;
};

TEST_P(Stateful, AnEditInTheMiddleOfALongPromptReusesHalfOfWhatComesBefore) {
  for (const std::vector<int>& readers : {std::vector{0}, {1}, {1, 0}}) {
    for (const int at : {2047, 4000, 4096, 7000}) {
      Scheduler scheduler = scheduler_with(readers);
      std::vector<Token> prompt = text(1, 8000);
      ask(scheduler, prompt);
      ++prompt[at] %= spec.vocab;
      EXPECT_GE(2 * ask(scheduler, prompt).outcome.cached_tokens(), at);
      // That showed where prompts part, so the next one goes on from there.
      ++prompt[at] %= spec.vocab;
      EXPECT_GE(ask(scheduler, prompt).outcome.cached_tokens(), at - kPageTokens);
    }
  }
}

// Checkpoints cut the prompt into more chunks than its length would.
TEST_P(Stateful, ARunnerThatStreamsMeetsEachLayerOnceForManyChunks) {
  decode.streaming = prefill.streaming = {.least = 50, .most = 600};
  for (const int reader : {0, 1}) {
    Scheduler scheduler = scheduler_with({reader});
    for (const auto& [length, passes] : {std::pair(1100, 2), {600, 1}}) {
      const std::vector<Span> spans = ask(scheduler, text(length, length)).outcome.spans;
      std::vector<int> layers;
      for (const Span& span : spans) {
        if (span.kv_bytes == 0 && span.layers.size() == 1) layers.push_back(span.layers.begin);
      }
      layers.erase(std::unique(layers.begin(), layers.end()), layers.end());
      EXPECT_EQ(layers.size(), passes * spec.layer_count()) << length;
    }
    for (const Span& span : ask(scheduler, text(2, 40)).outcome.spans)
      EXPECT_TRUE(span.kv_bytes > 0 || span.layers.size() == spec.layer_count());
    Conversations(reader, spec.vocab, 1500, [&](const Request& request) {
      return fresh(request);
    }).run(scheduler, 40, SIZE_MAX);
  }
}

TEST_P(Stateful, ARunnerThatStreamsTakesFewerTokensAtOnceIfItsWindowsWouldNotFit) {
  decode.streaming = {.least = 50, .most = 8000};
  decode.kv_bytes = 4 * retention.bytes({8000}, 0, kPageTokens) + retention.lag_bytes(8000, 1000);
  Scheduler scheduler = scheduler_with();
  std::vector<Token> prompt = text(1, 8000);
  ask(scheduler, prompt);
  EXPECT_EQ(scheduler.load().computed_tokens, 8002);  // and so in one try
}

// The step for the last token was queued before anyone knew that the answer would end there.
TEST_P(Stateful, TheNextTurnGoesOnFromTheEndOfTheAnswer) {
  Scheduler scheduler = scheduler_with();
  std::vector<Token> prompt = text(1, 300);
  for (int turn = 0; turn < 10; ++turn) {
    const Token last = fresh({.prompt = prompt, .max_tokens = 5 + 9 * turn}).back();
    prompt = joined(prompt, ask(scheduler, prompt, 1000, {last}).ids());
    const int length = static_cast<int>(prompt.size());
    prompt = joined(prompt, text(turn, 20));
    EXPECT_GE(ask(scheduler, prompt).outcome.cached_tokens(), length - 1);
  }
}

TEST_P(Stateful, APromptThatPartsNearEitherEndOfTheAnswerReadsLittleAgain) {
  for (const int kept : {297, 300, 310, 470, 499}) {
    Scheduler scheduler = scheduler_with();
    const std::vector<Token> all = joined(text(1, 300), ask(scheduler, text(1, 300), 200).ids());
    const Collected answer = ask(scheduler, joined(first_of(all, kept), text(2, 9)));
    EXPECT_GE(answer.outcome.cached_tokens(), kept - kPageTokens);
  }
}

TEST_P(Stateful, ChoicesReadTheirPromptOnce) {
  Scheduler scheduler = scheduler_with();
  std::vector<Scheduler::Events> running(4);
  for (Scheduler::Events& events : running) {
    events = scheduler.submit({.prompt = text(1, 3000), .max_tokens = 1, .keep_kv = true});
  }
  for (const Scheduler::Events& events : running) collect(events);
  EXPECT_LE(scheduler.load().computed_tokens, 3000 + 3 * kPageTokens);
}

TEST_P(Stateful, OnlyWhatTheOtherSideNeedsCrosses) {
  Scheduler scheduler = scheduler_with({1});
  const Request once = {.prompt = text(1, 2001), .max_tokens = 1};
  const std::size_t window_bytes = retention.position_bytes() - retention.full_position_bytes();
  const std::size_t end_bytes = retention.state_bytes() + (kWindow + kPageTokens) * window_bytes;
  EXPECT_LE(collect(scheduler.submit(once)).outcome.kv_bytes,
            2000 * retention.full_position_bytes() + end_bytes);

  // In the next turn, the prefill device still has the KV of full attention.
  const std::vector<Token> all = joined(once.prompt, ask(scheduler, once.prompt).ids());
  EXPECT_LE(ask(scheduler, joined(all, text(2, 6))).outcome.kv_bytes,
            (kWindow + 2 * kPageTokens) * retention.full_position_bytes() + 2 * end_bytes);
}

TEST_P(Stateful, AFaultCostsOnlyWhatCameAfterTheLastCheckpoint) {
  prefill.step_tokens = 64;
  prefill.step_fails = [steps = 0]() mutable { return ++steps > 11 * 4; };
  const Request request = {.prompt = text(1, 1000), .max_tokens = 3, .keep_kv = true};
  const Collected answer = collect(scheduler_with({1}).submit(request));
  EXPECT_EQ(answer.ids(), fresh(request));
  EXPECT_THAT(answer.outcome.plan,
              ElementsAre(PlanPart{"prefill", {0, 512}}, PlanPart{"decode", {512, 1000}}));
}

TEST_P(Stateful, APromptThatFitsOnlyWithoutCheckpointsIsStillAnswered) {
  decode.kv_bytes =
      retention.bytes({3000}, 0, kPageTokens) + retention.lag_bytes(3000, 4 * kPageTokens);
  for (const std::vector<int>& readers : {std::vector{0}, {1}, {1, 0}}) {
    Scheduler scheduler = scheduler_with(readers, {.cache_bytes = 1 << 30});
    EXPECT_EQ(ask(scheduler, text(1, 2990)).outcome.error, "");
  }
}

// With every kind of plan, tight memory, small caches, and faults on the way between the runners.
TEST_P(Stateful, EveryAnswerIsThatOfAFreshRun) {
  const std::vector<std::vector<int>> readers = {{0}, {1}, {1, 0}, {0, 1}, {1, 2}, {2, 1}, {}};
  int cached_tokens = 0;
  for (unsigned seed = 0; seed < 42; ++seed) {
    SCOPED_TRACE(seed);
    Conversations all(seed + GTEST_FLAG_GET(random_seed), spec.vocab, 700,
                      [&](const Request& request) { return fresh(request); });
    const auto now_and_then = [&](unsigned odds) {
      return
          [odds, random = std::mt19937(all.below(1000))]() mutable { return random() % odds == 0; };
    };
    const std::size_t one = retention.bytes({832}) + retention.lag_bytes(832, 5 * kPageTokens);
    decode.kv_bytes = one + all.below(seed % 2 == 0 ? one : 10 * one);
    prefill.kv_bytes = one + all.below(2 * one);
    for (HashDevice* device : {&decode, &prefill, &third}) device->step_tokens = 8 + all.below(100);
    prefill.step_fails = now_and_then(150);
    prefill.loses_slab = now_and_then(300);
    third.step_fails = now_and_then(150);
    const std::size_t cache_bytes = all.below(8 * one);
    {
      Scheduler scheduler =
          scheduler_with(readers[seed % readers.size()],
                         {.parallel = 1 + all.below(4), .cache_bytes = cache_bytes});
      ASSERT_NO_FATAL_FAILURE(all.run(scheduler, 30, cache_bytes));
    }
    for (const HashDevice* device : {&decode, &prefill, &third}) {
      EXPECT_LE(device->bytes_left_held, cache_bytes);
    }
    cached_tokens += all.cached_tokens();
  }
  EXPECT_GT(cached_tokens, 42 * 30 * 30);
}

INSTANTIATE_TEST_SUITE_P(All, Stateful,
                         testing::Values("hybrid", "windows", "only_windows", "both"),
                         [](const auto& test) { return std::string(test.param); });

// The same with real arithmetic, on a device where no split changes a bit.
TEST(StatefulModels, EveryAnswerIsThatOfAFreshRun) {
  for (const char* family : {"qwen3_5", "gemma4_edge"}) {
    SCOPED_TRACE(family);
    const std::shared_ptr<const Model> model = family_model(family);
    const auto worker = [&](const char* name, std::size_t kv_bytes) {
      return std::make_unique<Worker>(
          name, [&] { return make_reference_backend()->load(model, {.kv_bytes = kv_bytes}); });
    };
    const std::size_t one = 200 * model->spec.position_bytes(4) + model->spec.state_bytes();
    Scheduler alone = scheduler_of(model->spec, {0}, {.cache_bytes = 0}, worker("alone", one));
    Conversations all(1, model->spec.vocab, 160,
                      [&](const Request& request) { return collect(alone.submit(request)).ids(); });
    for (const std::vector<int>& readers : {std::vector{1}, {1, 0}}) {
      Scheduler scheduler = scheduler_of(model->spec, readers, {.cache_bytes = 3 * one},
                                         worker("decode", 4 * one), worker("prefill", 2 * one));
      ASSERT_NO_FATAL_FAILURE(all.run(scheduler, 12, 3 * one));
    }
    EXPECT_GT(all.cached_tokens(), 0);
  }
}

}  // namespace
}  // namespace pd::test

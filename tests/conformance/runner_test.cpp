// The contract of Runner, on each device that decodes, alone.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "conformance/devices.h"
#include "device/compare.h"
#include "planner/calibrate.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

class Alone : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!device.unavailable().empty()) GTEST_SKIP() << device.unavailable();
  }

  void use(const std::string& family) {
    model = steady_model(family);
    all = {0, model->spec.layer_count()};
    sequence = random_tokens(7, 900, model->spec.vocab);
  }

  std::vector<Token> first(int count) const { return {sequence.begin(), sequence.begin() + count}; }

  Item item(SeqId seq, Range part, int outputs = 1) const {
    return {.seq = seq,
            .start = part.begin,
            .tokens = {sequence.begin() + part.begin, sequence.begin() + part.end},
            .outputs = outputs,
            .want_logits = true};
  }

  // The result's rows must be those of the positions before `end`.
  void expect_close(const ItemResult& result, const Truth& truth, int end) const {
    ASSERT_EQ(result.error, "");
    const std::size_t vocab = model->spec.vocab;
    const std::size_t rows = result.tokens.size();
    ASSERT_EQ(result.logits.size(), rows * vocab);
    for (std::size_t row = 0; row < rows; ++row) {
      EXPECT_LE(logprob_difference(std::span(result.logits).subspan(row * vocab, vocab),
                                   truth.logits[end - rows + row]),
                device.tolerance.logprob)
          << "at position " << end - rows + row;
    }
  }

  const Device device = GetParam();
  std::shared_ptr<Model> model;
  Range all;
  std::vector<Token> sequence;
};

// The head of the same model, applied here, must turn the states into its logits.
TEST_P(Alone, AnEmbeddingModelGivesItsHiddenStates) {
  for (const char* family : {"llama2", "qwen3"}) {
    SCOPED_TRACE(family);
    use(family);
    const std::filesystem::path folder = fixture("families") / family;
    Config config = read_config(folder);
    config.embed_with({.modes = {Pooling::Mode::kMean}});
    const auto runner = device.load(load_model(folder, config, {.random = true}));
    const Truth truth(model, first(41));
    runner->open(1, std::nullopt);
    for (const Range part : {Range{0, 40}, Range{40, 41}}) {
      ItemResult result = run_item(*runner, all, item(1, part, part.size()));
      const std::vector<float> states = std::exchange(result.logits, {});
      std::vector<float> row(model->spec.hidden);
      ASSERT_EQ(states.size(), row.size() * part.size());
      for (auto state = states.begin(); state != states.end(); state += model->spec.hidden) {
        for (Token token = 0; token < model->spec.vocab; ++token) {
          model->head.read_row(token, row.data());
          result.logits.push_back(std::inner_product(row.begin(), row.end(), state, 0.F));
        }
      }
      expect_close(result, truth, part.end);
    }
    EXPECT_THAT(run_item(*runner, all, {.seq = 1, .start = 41}).error, HasSubstr("no sampled"));
  }
}

TEST_P(Alone, LongContextInStepsOfItsOwnSize) {
  for (const char* family : {"llama2", "mistral", "qwen3"}) {
    SCOPED_TRACE(family);
    use(family);
    const Truth truth(model, first(702));
    const auto runner = device.load(model, {.threads = 2});
    EXPECT_LE(logprob_difference(trace_prompt(*runner, *runner, 1, all.end, first(700)).logits,
                                 truth.logits[699]),
              device.tolerance.logprob);
    // A long and a short sequence in one step.
    runner->open(2, std::nullopt);
    run_item(*runner, all, item(2, {0, 5}));
    runner->submit({all, {item(1, {700, 701}), item(2, {5, 6})}});
    const std::vector<ItemResult> results = runner->collect();
    expect_close(results[0], truth, 701);
    expect_close(results[1], truth, 6);
  }
}

TEST_P(Alone, RunsTheSliceOfAHybridThatThePlannerMeasures) {
  for (const char* family : kHybridFamilies) {
    SCOPED_TRACE(family);
    use(family);
    const auto slice = planner::slice_of(model, 2);
    EXPECT_GT(slice->spec.position_bytes(), 0);
    sequence = random_tokens(7, 20, slice->spec.vocab);
    const auto runner = device.load(slice);
    runner->open(1, std::nullopt);
    EXPECT_LE(logprob_difference(run_item(*runner, {0, 2}, item(1, {0, 20})).logits,
                                 Truth(slice, sequence).logits.back()),
              device.tolerance.logprob);
  }
}

TEST_P(Alone, MixesChunksAndSingleTokensWithSeveralOutputs) {
  for (const char* family : all_families()) {
    SCOPED_TRACE(family);
    use(family);
    if (!device.refusal(*model).empty()) continue;  // its pairs report that as skipped
    const Truth truth(model, first(70));
    const auto runner = device.load(model);
    for (const SeqId seq : {1, 2, 3, 4}) runner->open(seq, std::nullopt);
    runner->submit({all, {item(1, {0, 60}, 0), item(2, {0, 1}), item(3, {0, 17}, 17)}});
    runner->submit(
        {all, {item(4, {0, 66}, 2), item(3, {17, 18}), item(1, {60, 69}, 4), item(2, {1, 2})}});
    for (const auto& ends : {std::vector{60, 1, 17}, std::vector{66, 18, 69, 2}}) {
      const std::vector<ItemResult> results = runner->collect();
      ASSERT_EQ(results.size(), ends.size());
      for (std::size_t i = 0; i < ends.size(); ++i) expect_close(results[i], truth, ends[i]);
    }
  }
}

TEST_P(Alone, SequencesThatShareAPrefixStayIndependent) {
  use("qwen2");
  const Truth truth(model, first(75));
  const auto runner = device.load(model);
  const std::size_t free = runner->free_kv_bytes();
  runner->open(1, std::nullopt);
  run_item(*runner, all, item(1, {0, 70}));
  runner->open(2, Prefix{1, 70});
  runner->open(3, Prefix{1, 66});
  runner->truncate(1, 30);
  ASSERT_TRUE(run_item(*runner, all, {.seq = 1, .start = 30, .tokens = std::vector(45, 1)}).ok());
  ASSERT_TRUE(run_item(*runner, all, {.seq = 3, .start = 66, .tokens = std::vector(9, 2)}).ok());
  runner->close(1);
  expect_close(run_item(*runner, all, item(2, {70, 75})), truth, 75);
  runner->close(2);
  runner->close(3);
  EXPECT_EQ(runner->free_kv_bytes(), free);
}

TEST_P(Alone, GoesBackOnlyToWhatItHasKept) {
  for (const char* family : {"mistral", "gemma4_edge", "qwen3_5", "nemotron_h"}) {
    SCOPED_TRACE(family);
    use(family);
    if (!device.refusal(*model).empty()) continue;
    const Truth truth(model, first(401));
    const auto runner = device.load(model);
    const std::size_t free = runner->free_kv_bytes();
    runner->open(1, std::nullopt);
    runner->set_checkpoints(1, {70, 210});
    for (const int end : {70, 140, 210, 290, 340, 400}) {
      ASSERT_EQ(run_item(*runner, all, item(1, {runner->length(1), end}, 0)).error, "");
    }
    for (const auto& [wanted, found] : {std::pair{100, 70}, {210, 210}, {300, 210}, {500, 400}}) {
      EXPECT_EQ(runner->resumable(1, wanted), found);
    }
    EXPECT_THAT(error_of([&] { runner->open(2, Prefix{1, 300}); }), HasSubstr("only from 210"));
    EXPECT_THAT(error_of([&] { runner->truncate(1, 100); }), HasSubstr("only from 70"));
    EXPECT_THAT(error_of([&] { runner->set_checkpoints(1, {300}); }), HasSubstr("too late"));

    // What the others write leaves a checkpoint as it was.
    for (const SeqId seq : {2, 3}) {
      runner->open(seq, Prefix{1, 210});
      expect_close(run_item(*runner, all, item(seq, {210, 230})), truth, 230);
    }
    expect_close(run_item(*runner, all, item(1, {400, 401})), truth, 401);
    runner->truncate(3, 70);
    expect_close(run_item(*runner, all, item(3, {70, 71})), truth, 71);

    // One that has only full attention's KV cannot go on until it is handed the rest.
    const int start = Retention(model->spec).full_attention_before(210);
    runner->open(4, Prefix{1, start, true});
    EXPECT_THAT(run_item(*runner, all, item(4, {start, start + 1})).error, HasSubstr("not handed"));
    std::vector<KvSlab> rest;
    runner->export_kv(1, {start, 210}, [&](KvSlab slab) { rest.push_back(std::move(slab)); });
    for (const KvSlab& slab : rest) ASSERT_TRUE(runner->import_kv(4, slab));
    expect_close(run_item(*runner, all, item(4, {210, 211})), truth, 211);

    for (const SeqId seq : {1, 2, 3, 4}) runner->close(seq);
    EXPECT_EQ(runner->free_kv_bytes(), free);
  }
}

// With two steps in flight, so that each token is fed back before the host has seen it.
TEST_P(Alone, SamplesByTheSharedRules) {
  use("llama3");
  const auto runner = device.load(model);
  for (const Sampling rules :
       {Sampling{}, Sampling{.repeat_penalty = 3}, Sampling{.temperature = 1, .seed = 1},
        Sampling{.temperature = 2, .top_k = 7, .seed = 2},
        Sampling{.temperature = 5, .top_k = 1500, .top_p = 0.9F, .seed = 3},
        Sampling{.temperature = 0.4F, .top_p = 0.5F, .seed = 4},
        Sampling{.temperature = 1, .top_p = 0, .seed = 5},
        Sampling{.temperature = 1.5F, .min_p = 0.4F, .seed = 6},
        Sampling{1.3F, 0.8F, 40, 0.95F, 0.05F, 7}}) {
    std::vector<Token> seen = first(30);
    Item next = item(1, {0, 30});
    next.sampling = rules;
    runner->open(1, std::nullopt);
    runner->submit({all, {next}});
    ItemResult result;
    for (int step = 0; step < 12; ++step) {
      next.start = static_cast<int>(seen.size());
      next.tokens.clear();
      next.history = seen;
      runner->submit({all, {next}});
      result = runner->collect().front();
      ASSERT_EQ(result.error, "");
      ASSERT_EQ(result.tokens[0], sample(result.logits, rules, next.start, seen))
          << "seed " << rules.seed;
      seen.push_back(result.tokens[0]);
    }
    expect_close(runner->collect().front(), Truth(model, seen), static_cast<int>(seen.size()));
    runner->close(1);
  }
}

// Each step has three sequences: one with biases, one with a mask too, and one with neither.
TEST_P(Alone, ObeysBiasesAndMasks) {
  use("llama3");
  const auto runner = device.load(model);
  const int vocab = model->spec.vocab;
  for (const SeqId seq : {1, 2, 3}) runner->open(seq, std::nullopt);
  for (int at = 0; at < 12; ++at) {
    Step step = {all, {item(1, {at, at + 1}), item(2, {at, at + 1}), item(3, {at, at + 1})}};
    for (Item& next : step.items) {
      next.history = first(at);
      if (at % 3 == 1) next.sampling = {.temperature = 1, .top_k = 40, .top_p = 0.9F, .seed = 1};
      if (at % 3 == 2) next.sampling = {.repeat_penalty = 1.5F, .temperature = 0.7F, .seed = 2};
    }
    LogitEdits edits;
    for (Token id = at; id < vocab; id += 3)
      edits.biases.push_back({id, 6 * random_unit(at, id) - 3});
    step.items[0].edits = edits;
    edits.allowed.resize(ceil_div(vocab, 32));
    for (const Token id : random_tokens(at, 1 + at * at, vocab))
      edits.allowed[id / 32] |= 1U << id % 32;
    step.items[1].edits = edits;

    runner->submit(step);
    const std::vector<ItemResult> results = runner->collect();
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Item& sent = step.items[i];
      ASSERT_EQ(results[i].error, "");
      EXPECT_TRUE(sent.edits.allows(results[i].tokens[0]));
      EXPECT_EQ(results[i].tokens[0],
                sample(results[i].logits, sent.sampling, at + 1, first(at + 1), sent.edits));
    }
  }
  Item nothing_allowed = item(1, {12, 13});
  nothing_allowed.edits.allowed.resize(ceil_div(vocab, 32));
  EXPECT_FALSE(run_item(*runner, all, nothing_allowed).ok());
}

TEST_P(Alone, RunningOutOfMemoryChangesNothing) {
  use("llama2");
  const auto runner = device.load(model, {.kv_bytes = 250 << 10, .step_tokens = 900 + 64});
  const int room = runner->capacity().context;
  ASSERT_LT(room, 900);
  runner->open(1, std::nullopt);
  runner->open(2, std::nullopt);
  ASSERT_TRUE(runner->reserve(1, 64));
  const std::size_t free = runner->free_kv_bytes();
  EXPECT_FALSE(runner->reserve(2, room));
  EXPECT_FALSE(
      runner->import_kv(2, KvSlab::allocate(0, {0, room}, DType::kF16, model->spec.kv_width(0))));
  runner->submit({all, {item(2, {0, room}), item(1, {0, 64})}});
  const std::vector<ItemResult> results = runner->collect();
  EXPECT_EQ(results[0].status, ItemResult::Status::kOutOfMemory);
  expect_close(results[1], Truth(model, first(64)), 64);
  EXPECT_EQ(runner->length(2), 0);
  EXPECT_EQ(runner->free_kv_bytes(), free);
  runner->close(1);
  EXPECT_TRUE(runner->reserve(2, room));
}

TEST_P(Alone, ABadItemFailsAlone) {
  use("mistral");
  const auto runner = device.load(model);
  for (const SeqId seq : {1, 2, 3, 4}) runner->open(seq, std::nullopt);
  runner->submit({all,
                  {item(1, {3, 5}),
                   {.seq = 2, .tokens = {263}},
                   item(3, {0, 4}),
                   {.seq = 4},
                   item(9, {0, 1})}});
  const std::vector<ItemResult> results = runner->collect();
  EXPECT_THAT(results[0].error, HasSubstr("holds 0 positions"));
  EXPECT_THAT(results[1].error, HasSubstr("outside the model's vocabulary"));
  expect_close(results[2], Truth(model, first(4)), 4);
  EXPECT_THAT(results[3].error, HasSubstr("no sampled token"));
  EXPECT_THAT(results[4].error, HasSubstr("not open"));
  EXPECT_THAT(run_item(*runner, {1, 2}, item(1, {0, 2}, 0)).error, HasSubstr("layers below 1"));
  EXPECT_THAT(error_of([&] { runner->import_kv(1, KvSlab::allocate(0, {1, 2}, DType::kF16, 10)); }),
              HasSubstr("cannot follow"));
}

TEST_P(Alone, NanIsAnErrorAndNeverAToken) {
  using Place = std::function<float&(Model&)>;
  for (const Place& place :
       {Place([](Model& m) -> float& { return m.final_norm[3]; }),
        Place([](Model& m) -> float& { return m.layers[0].attention.q_bias[5]; }),
        Place([](Model& m) -> float& { return m.layers[2].attention.k_bias[0]; })}) {
    use("qwen2");
    place(*model) = NAN;
    const auto runner = device.load(model);
    for (const int length : {1, 20}) {
      runner->open(length, std::nullopt);
      const ItemResult result = run_item(*runner, all, item(length, {0, length}));
      EXPECT_THAT(result.error, HasSubstr("NaN"));
      EXPECT_TRUE(result.tokens.empty());
    }
  }
}

// Queries and keys near 300 in a head of 128 give products far beyond f16.
TEST_P(Alone, HugeAttentionScoresStayFinite) {
  use("qwen3");
  for (LayerWeights& layer : model->layers) {
    std::ranges::fill(layer.attention.q_norm, 300.0F);
    std::ranges::fill(layer.attention.k_norm, 300.0F);
  }
  const auto runner = device.load(model);
  const Trace trace = trace_prompt(*runner, *runner, 1, all.end, first(100));
  EXPECT_TRUE(std::ranges::all_of(trace.logits, [](float logit) { return std::isfinite(logit); }));
}

TEST_P(Alone, ResidualBeyondF16IsRightOrRefused) {
  use("llama2");
  for (float& gain : model->layers[1].feed_forward_norm)
    gain *= 500;  // the MLP then adds over 100,000
  const auto runner = device.load(model);
  runner->open(1, std::nullopt);
  const Truth truth(model, first(21));
  for (const Range part : {Range{0, 20}, Range{20, 21}}) {
    const ItemResult result = run_item(*runner, all, item(1, part));
    if (!result.ok()) {
      EXPECT_THAT(result.error, HasSubstr("overflow 16 bits"));
      return;
    }
    expect_close(result, truth, part.end);
  }
}

INSTANTIATE_TEST_SUITE_P(All, Alone, testing::ValuesIn(decode_devices()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace pd::test

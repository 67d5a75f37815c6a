// On `cpu`, a token's logits are the same in every bit however it came to be computed: alone, in a
// batch, in chunks, after a cached prefix, a layer at a time, or after another runner's KV, and on
// any number of threads. The exception is f16 and bf16 weights on AMX.
// --gtest_random_seed=N tries other steps.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/cpu.h"
#include "backends/reference/reference.h"
#include "base/random.h"
#include "conformance/devices.h"
#include "device/compare.h"
#include "support/models.h"
#include "support/quantised_models.h"
#include "support/support.h"

namespace pd::test {
namespace {

// Tokens in a step: each size of group, and either side of each change of kernel or of tile.
constexpr std::array kStepSizes = {1,  2,  3,  4,  5,  6,  8,  12, 13, 16,
                                   17, 24, 25, 32, 33, 49, 64, 65, 100};

// Reads parts of one text in random steps, and holds them to reading it a token at a time.
class Rereader {
 public:
  Rereader(const Backend& backend, std::shared_ptr<const Model> model, int length)
      : backend_(backend),
        model_(std::move(model)),
        text_(random_tokens(1, length, model_->spec.vocab)),
        runner_(backend.load(model_, {.threads = 1})) {
    if (model_->spec.state_bytes() == 0) checkpoints_ = every_page(length);
    runner_->open(0, std::nullopt);
    for (int at = 0; at < length; ++at) {
      const ItemResult result = run_alone(*runner_, layers(), item(0, {at, at + 1}, 1));
      expected_.insert(expected_.end(), result.logits.begin(), result.logits.end());
    }
    runner_->truncate(0, 0);
  }

  // Moves to a new runner, with the KV of the longest sequence so far.
  void hand_over() {
    constexpr std::array kThreads = {1, 2, 3, 4, 7};
    threads_ = kThreads[below(kThreads.size())];
    std::unique_ptr<Runner> next = backend_.load(model_, {.threads = threads_});
    next->open(0, std::nullopt);
    next->set_checkpoints(0, checkpoints_);
    const Prefix from = longest();
    Positions stops(checkpoints_.begin(), checkpoints_.lower_bound(from.length));
    stops.insert(from.length);
    for (const int stop : stops) {
      runner_->export_kv(from.seq, {next->length(0), stop},
                         [&](const KvSlab& slab) { EXPECT_TRUE(next->import_kv(0, slab)); });
    }
    runner_ = std::move(next);
    held_ = {{0, from.length}};
  }

  // One step of `tokens`, in chunks of at most `most`. Each follows a prefix of an earlier one.
  testing::AssertionResult step(int tokens, int most) {
    std::vector<Item> items;
    for (int outputs = runner_->capacity().step_outputs; tokens > 0;) {
      const int size = std::min({tokens, items.empty() ? most : 1 + below(most), length()});
      Prefix from = items.empty() ? longest() : held_[below(held_.size())];
      from.length = std::min(items.empty() ? from.length : below(from.length + 1), length() - size);
      const SeqId seq = held_.size() + items.size();
      from.length = runner_->resumable(from.seq, from.length);
      runner_->open(seq, from);
      runner_->set_checkpoints(seq, checkpoints_);
      const int wanted = items.empty() || below(2) ? size : below(size + 1);
      items.push_back(item(seq, {from.length, from.length + size}, std::min(wanted, outputs)));
      outputs -= items.back().outputs;
      tokens -= size;
    }

    const int each = below(3) == 0 ? 1 : layers();
    std::vector<ItemResult> results;
    for (int layer = 0; layer < layers(); layer += each) {
      Step part = {{layer, layer + each}, items};
      for (Item& sent : part.items) sent.outputs = part.layers.end == layers() ? sent.outputs : 0;
      runner_->submit(std::move(part));
      results = runner_->collect();
    }
    for (std::size_t i = 0; i < items.size(); ++i) {
      held_.push_back({items[i].seq, items[i].end()});
      if (!matches(items[i], results[i])) {
        return testing::AssertionFailure()
               << "positions " << items[i].start << " to " << items[i].end() << " differ, among "
               << items.size() << " items, on " << threads_ << " threads. " << results[i].error;
      }
    }
    return testing::AssertionSuccess();
  }

 private:
  int layers() const { return model_->spec.layer_count(); }
  int length() const { return static_cast<int>(text_.size()); }
  Prefix longest() const { return std::ranges::max(held_, {}, &Prefix::length); }

  int below(std::size_t limit) {
    return static_cast<int>(random_bits(GTEST_FLAG_GET(random_seed), drawn_++) % limit);
  }

  Item item(SeqId seq, Range part, int outputs) const {
    return {.seq = seq,
            .start = part.begin,
            .tokens = {text_.begin() + part.begin, text_.begin() + part.end},
            .outputs = outputs,
            .want_logits = true};
  }

  bool matches(const Item& sent, const ItemResult& result) const {
    const std::size_t vocab = model_->spec.vocab;
    if (!result.ok() || result.logits.size() != sent.outputs * vocab) return false;
    return sent.outputs == 0 || std::memcmp(static_cast<const void*>(result.logits.data()),
                                            &expected_[(sent.end() - sent.outputs) * vocab],
                                            result.logits.size() * sizeof(float)) == 0;
  }

  const Backend& backend_;
  std::shared_ptr<const Model> model_;
  std::vector<Token> text_;
  std::vector<float> expected_;  // [positions][vocab]
  std::unique_ptr<Runner> runner_;
  Positions checkpoints_;
  std::vector<Prefix> held_ = {{0, 0}};  // all that runner_ holds
  int threads_ = 1;
  std::uint64_t drawn_ = 0;
};

class Exact : public testing::TestWithParam<std::string> {
 protected:
  // The steps take turns to be a batch of answers, one chunk, and a ragged mix.
  void check(std::shared_ptr<const Model> model, int length, std::span<const int> sizes) {
    Rereader reader(*backend_, std::move(model), length);
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if (i % 4 == 0) reader.hand_over();
      const std::array most = {1, sizes[i], ceil_div(sizes[i], 3)};
      ASSERT_TRUE(reader.step(sizes[i], most[(i + models_) % 3])) << sizes[i] << " tokens";
    }
    ++models_;
  }

  // Several blocks of columns and of rows, more tokens than any tile or group takes, several pages,
  // and a window that leaves whole pages behind.
  void check_wide_and_long(DType type, int bits = 0) {
    Config config = read_config(fixture("families/mistral"));
    config.spec.vocab = 421;
    config.spec.hidden = 2112;
    config.spec.layers.assign(2, {config.spec.attention(0), MlpSpec{64}});
    config.spec.attention(0).window = 130;
    config.spec.attention(1).window = 0;
    std::vector<int> sizes = {255};
    sizes.insert(sizes.end(), kStepSizes.begin(), kStepSizes.end());
    SCOPED_TRACE(testing::Message() << name_of(type) << ", " << bits << " bits");
    check(load_model({}, config, {type, bits, true}), 330, sizes);
  }

  const bool amx = GetParam() == "amx";

 private:
  std::unique_ptr<Backend> backend_ = make_cpu_backend(GetParam());
  std::size_t models_ = 0;
};

TEST_P(Exact, EachFamily) {
  for (const char* family : all_families()) {
    SCOPED_TRACE(family);
    const Config config = read_config(fixture(std::string("families/") + family));
    const DType type = amx ? DType::kF32 : config.dtype;
    check(load_model({}, config, {.type = type, .random = true}), 140, kStepSizes);
  }
}

TEST_P(Exact, EachHybridPlainAndQuantised) {
  for (const char* family : kHybridFamilies) {
    SCOPED_TRACE(family);
    const Config config = read_config(fixture(std::string("families/") + family));
    const DType type = amx ? DType::kF32 : config.dtype;
    check(load_model({}, config, {.type = type, .random = true}), 140, kStepSizes);
    check(load_model({}, config, {DType::kF32, 4, true}), 70, std::array{2, 9, 17, 35, 100});
  }
}

// Their routers stay as they are, and so do matrices that are no whole number of blocks wide.
TEST_P(Exact, EachFeatureQuantised) {
  for (const char* family : kFeatureFamilies) {
    SCOPED_TRACE(family);
    const Config config = read_config(fixture(std::string("families/") + family));
    check(load_model({}, config, {DType::kF32, 4, true}), 70, std::array{2, 9, 17, 35, 100});
  }
}

TEST_P(Exact, AWideModelInF32AndQuantised) {
  for (const int bits : {0, 4}) check_wide_and_long(DType::kF32, bits);
}

TEST_P(Exact, AWideModelIn16Bits) {
  if (amx) GTEST_SKIP() << "the matrix unit rounds these weights in its own way";
  for (const DType type : {DType::kF16, DType::kBF16}) check_wide_and_long(type);
}

TEST_P(Exact, EachScheme) {
  for (const Scheme& scheme : sample_schemes()) {
    SCOPED_TRACE(describe(scheme));
    check(quantised_model("whole_blocks", {scheme}), 24, std::array{2, 9, 17, 35});
  }
}

TEST_P(Exact, SchemesMixedInOneModel) {
  check(quantised_model("whole_blocks", sample_schemes()), 70, kStepSizes);
}

TEST_P(Exact, SchemesMixedWith16Bits) {
  if (amx) GTEST_SKIP() << "the matrix unit rounds these weights in its own way";
  check(quantised_model("odd_blocks", sample_schemes()), 70, kStepSizes);
}

INSTANTIATE_TEST_SUITE_P(All, Exact, testing::ValuesIn(cpu_instruction_sets()),
                         [](const auto& test) { return test.param; });

TEST(ExactReference, NoStepChangesABit) {
  const auto backend = make_reference_backend();
  Rereader reader(*backend, family_model("mistral"), 70);
  for (const int size : {33, 17, 5}) {
    for (const int most : {size, 1}) EXPECT_TRUE(reader.step(size, most));
    reader.hand_over();
  }
}

TEST(ExactWorker, WithTheSameKernelsItChangesNoBit) {
  const auto model = family_model("llama1");
  const std::vector<Token> prompt = random_tokens(1, 100, model->spec.vocab);
  const std::vector<Device> devices = all_devices();
  const auto worker = std::ranges::find(devices, "remote", &Device::name)->load(model);
  const auto local = make_cpu_backend()->load(model, {.step_tokens = 1});
  EXPECT_EQ(trace_prompt(*worker, *local, 1, model->spec.layer_count(), prompt).logits,
            trace_prompt(*local, *local, 2, model->spec.layer_count(), prompt).logits);
}

}  // namespace
}  // namespace pd::test

// KV in 8 bits, on each device and between them, against `reference`, whose own stays in fp32.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "conformance/devices.h"
#include "device/compare.h"
#include "support/models.h"
#include "support/q8_numbers.h"
#include "support/support.h"

namespace pd::test {
namespace {

// Added to a device's own.
constexpr Tolerance kQ8Rounding = {0.02, 0.1};

// Heads of 10 to 512; biases, windows, sinks, shared KV, gates, states and latent rows.
constexpr std::array kQ8Families = {"mistral",    "qwen2",       "qwen3",
                                    "gemma3",     "gemma4_edge", "gpt_oss",
                                    "gemma4_moe", "qwen3_5",     "glm4_moe_lite"};

std::shared_ptr<Model> model_with_q8(const std::string& family) {
  auto model = steady_model(family);
  model->spec.kv_type = KvType::kQ8;
  return model;
}

// The other instruction sets of `cpu` have their kernel tests.
bool is_cpu_variant(const Device& device) {
  return device.name.starts_with("cpu_") && !device.name.starts_with("cpu_and_");
}

std::vector<Device> devices_with_q8() {
  std::vector<Device> devices = decode_devices();
  std::erase_if(devices, [](const Device& device) {
    return is_cpu_variant(device) || device.name.ends_with("reference");
  });
  return devices;
}

std::vector<std::tuple<Device, Device>> pairs_with_q8() {
  auto pairs = all_pairs();
  std::erase_if(pairs, [](const auto& pair) {
    const auto& [prefill, decode] = pair;
    return is_cpu_variant(decode) || (decode.name == "reference" && prefill.name != "cpu");
  });
  return pairs;
}

// Keys, then values; or latent rows.
std::vector<float> heads_in(const KvSlab& slab, bool latent) {
  const int count = slab.tokens.size();
  std::vector<float> numbers(std::size_t{2} * count * slab.width);
  for (int row = 0; row < 2 * count; ++row) {
    const int position = slab.tokens.begin + (latent ? row / 2 : row % count);
    const bool is_value = latent ? row % 2 == 1 : row >= count;
    convert(is_value ? slab.value(position) : slab.key(position), slab.type,
            numbers.data() + std::ptrdiff_t{row} * slab.width, DType::kF32, slab.width);
  }
  return numbers;
}

// `held` must be `source` after one rounding, which changes nothing if that has had one.
void expect_rounded(const ModelSpec& spec, const std::vector<KvSlab>& held,
                    const std::vector<KvSlab>& source) {
  for (const KvSlab& slab : held) {
    if (slab.width == 0) continue;
    const bool latent = std::holds_alternative<LatentAttentionSpec>(spec.layers[slab.layer].mixer);
    const int dim = latent ? 2 * slab.width : spec.attention(slab.layer).head_dim;
    EXPECT_EQ(count_unequal(heads_in(slab, latent),
                            rounded_to_q8(heads_in(source[slab.layer], latent), dim)),
              0)
        << "layer " << slab.layer;
  }
}

class Q8Kv : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!device.unavailable().empty()) GTEST_SKIP() << device.unavailable();
  }

  const Device device = GetParam();
  const Tolerance most = {device.tolerance.kv + kQ8Rounding.kv,
                          device.tolerance.logprob + kQ8Rounding.logprob};
};

TEST_P(Q8Kv, EachKindOfAttentionAgreesWithTheReference) {
  for (const char* family : kQ8Families) {
    SCOPED_TRACE(family);
    const auto model = model_with_q8(family);
    const std::vector<Token> prompt = random_tokens(1, 100, model->spec.vocab);
    const Truth truth(model, prompt);
    const auto runner = device.load(model);
    for (const int length : {2, 100}) {
      const Trace trace = trace_prompt(*runner, *runner, length, model->spec.layer_count(),
                                       std::span(prompt).first(length));
      const Disagreement found =
          compare(trace, {truth.kv_before(length), truth.logits[length - 1]});
      EXPECT_LE(found.worst_kv(), most.kv) << length << " tokens";
      EXPECT_LE(found.logprob, most.logprob) << length << " tokens";
      expect_rounded(model->spec, trace.kv, trace.kv);
    }

    // What comes in is rounded once, however often it then moves.
    std::vector<KvSlab> slabs;
    const auto reference = all_devices().front().load(model);
    open_with_prompt({reference.get()}, *runner, 3, model->spec.layer_count(), prompt);
    expect_rounded(model->spec, kv_at(*runner, 3, 100), truth.kv);
    runner->export_kv(3, {0, 100}, [&](KvSlab slab) { slabs.push_back(std::move(slab)); });
    runner->open(4, std::nullopt);
    for (const KvSlab& slab : slabs) ASSERT_TRUE(runner->import_kv(4, slab));
    expect_rounded(model->spec, kv_at(*runner, 4, 100), truth.kv);
  }
}

// Two sequences share a long prefix and part of a page. In one step, one has a token and the other
// guesses, of which the last are wrong and are then written over.
TEST_P(Q8Kv, DraftsInABatchFollowALongPrefix) {
  constexpr int kDraft = 7;
  constexpr int kRight = 4;
  for (const auto& [family, start] : {std::pair{"llama3", 700},
                                      {"qwen3", 316},
                                      {"gemma4_moe", 188},
                                      {"gemma4_edge", 316},
                                      {"glm4_moe_lite", 316}}) {
    SCOPED_TRACE(family);
    const auto model = model_with_q8(family);
    const int vocab = model->spec.vocab;
    const Range layers = {0, model->spec.layer_count()};
    const std::vector<Token> text = random_tokens(1, start + kRight + 2, vocab);
    const Truth truth(model, text);
    const auto runner = device.load(model, {.threads = 3, .step_tokens = 400});
    open_with_prompt({runner.get()}, *runner, 1, layers.end, std::span(text).first(start));
    runner->open(2, Prefix{1, start});

    const auto token_at = [&](SeqId seq, int at) {
      return Item{.seq = seq, .start = at, .tokens = {text[at]}, .outputs = 1, .want_logits = true};
    };
    const auto expect_close = [&](const ItemResult& result, int output, int at) {
      ASSERT_EQ(result.error, "");
      const auto logits = std::span(result.logits).subspan(std::size_t{1} * output * vocab, vocab);
      EXPECT_LE(logprob_difference(logits, truth.logits[at]), most.logprob) << "at " << at;
    };
    Item drafted = token_at(2, start);
    for (int i = 1; i <= kDraft; ++i) drafted.tokens.push_back(i <= kRight ? text[start + i] : 7);
    drafted.draft = kDraft;
    drafted.outputs = 1 + kDraft;
    runner->submit({layers, {token_at(1, start), drafted}});
    const std::vector<ItemResult> results = runner->collect();
    expect_close(results[0], 0, start);
    for (int i = 0; i <= kRight; ++i) expect_close(results[1], i, start + i);

    const int end = start + 1 + kRight;
    runner->truncate(2, end);
    expect_close(run_item(*runner, layers, token_at(2, end)), 0, end);
    expect_close(run_item(*runner, layers, token_at(1, start + 1)), 0, start + 1);
  }
}

TEST_P(Q8Kv, TakesLittleOverHalfTheMemory) {
  constexpr int kLength = 512;
  const auto taken = [&](const std::shared_ptr<const Model>& model) {
    const auto runner = device.load(model, {.kv_bytes = 64 << 20});
    const std::size_t free = runner->free_kv_bytes();
    runner->open(1, std::nullopt);
    EXPECT_TRUE(runner->reserve(1, kLength));
    return free - runner->free_kv_bytes();
  };
  for (const char* family : {"llama3", "qwen3", "glm4_moe_lite"}) {
    SCOPED_TRACE(family);
    const auto model = model_with_q8(family);
    const double share = 1.0 * taken(model) / taken(steady_model(family));
    // These latent rows are padded to whole blocks. A spread runner reports its fullest device.
    EXPECT_LT(share, std::string(family) == "glm4_moe_lite" ? 0.57 : 0.54);
    if (!device.variant && std::string(family) != "glm4_moe_lite") {
      EXPECT_EQ(taken(model), Retention(model->spec).bytes({kLength}));
    }
  }
}

TEST_P(Q8Kv, NanOrOverflowIsAnErrorAndNeverAToken) {
  for (const float bad : {NAN, 1e6F}) {
    for (const auto bias : {&AttentionWeights::k_bias, &AttentionWeights::v_bias}) {
      const auto model = model_with_q8("qwen2");
      (model->layers[2].attention.*bias)[5] = bad;
      const auto runner = device.load(model);
      for (const int length : {1, 20}) {
        runner->open(length, std::nullopt);
        const ItemResult result = run_item(*runner, {0, model->spec.layer_count()},
                                           {.seq = static_cast<SeqId>(length),
                                            .tokens = random_tokens(1, length, model->spec.vocab),
                                            .outputs = 1});
        EXPECT_THAT(result.error, testing::HasSubstr("NaN")) << bad << ", " << length << " tokens";
        EXPECT_TRUE(result.tokens.empty());
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, Q8Kv, testing::ValuesIn(devices_with_q8()),
                         [](const auto& test) { return test.param.name; });

using Q8KvPair = testing::TestWithParam<std::tuple<Device, Device>>;

TEST_P(Q8KvPair, AHandoffAgreesWithTheReference) {
  const auto& [prefill, decode] = GetParam();
  for (const Device& device : {prefill, decode}) {
    if (!device.unavailable().empty()) GTEST_SKIP() << device.unavailable();
  }
  for (const char* family : {"qwen2", "gemma4_edge", "glm4_moe_lite"}) {
    SCOPED_TRACE(family);
    const auto model = model_with_q8(family);
    if (!prefill.refusal(*model).empty()) continue;
    const std::vector<Token> prompt = random_tokens(1, 90, model->spec.vocab);
    const Truth truth(model, prompt);
    const Disagreement found = compare(trace_prompt(*prefill.load(model), *decode.load(model), 1,
                                                    model->spec.layer_count(), prompt),
                                       {truth.kv, truth.logits.back()});
    EXPECT_LE(found.worst_kv(),
              std::max(prefill.tolerance.kv, decode.tolerance.kv) + kQ8Rounding.kv);
    EXPECT_LE(found.logprob,
              std::max(prefill.tolerance.logprob, decode.tolerance.logprob) + kQ8Rounding.logprob);
  }
}

INSTANTIATE_TEST_SUITE_P(All, Q8KvPair, testing::ValuesIn(pairs_with_q8()), [](const auto& test) {
  return std::get<0>(test.param).name + "_to_" + std::get<1>(test.param).name;
});

}  // namespace
}  // namespace pd::test

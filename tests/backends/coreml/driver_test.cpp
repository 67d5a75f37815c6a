// The prefill driver on the simulator, against `reference`.

#include "backends/coreml/driver.h"

#include <algorithm>

#include "backends/coreml/coreml.h"
#include "backends/coreml/sim/simulator.h"
#include "backends/reference/reference.h"
#include "base/error.h"
#include "base/random.h"
#include "device/compare.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::coreml {
namespace {

using enum ExportOptions::Weights;
using test::run_item;
using testing::HasSubstr;

// Relative KV errors. f16 rounds each op by up to 5e-4, and int8 each weight by up to 4e-3 of its
// row's largest; the families' large weights multiply both from layer to layer.
constexpr double kF16Error = 6e-3;
// Sixteen levels leave a twentieth of each weight, which is uniform here.
constexpr std::array kErrors = {std::pair(kF16, kF16Error), std::pair(kInt8, 0.05),
                                std::pair(kPalette8, 0.05), std::pair(kPalette4, 0.5)};

class Driver : public testing::Test {
 protected:
  Driver() {
    options.reports.step = [&](const PrefillStatistics& step) { steps.push_back(step); };
    use("qwen2");
  }

  void use(const std::string& family) {
    model = test::family_model(family);
    all = {0, model->spec.layer_count()};
    prompt = test::random_tokens(1, 101, model->spec.vocab);
  }

  std::unique_ptr<Runner> load(const RunnerOptions& limits = {.threads = 2}) {
    auto runner = make_ane_sim_backend(options)->load(model, limits);
    runner->open(1, std::nullopt);
    return runner;
  }

  Item part(int begin, int end, SeqId seq = 1) {
    return {.seq = seq,
            .start = begin,
            .tokens = {prompt.begin() + begin, prompt.begin() + end},
            .tee = [&](KvSlab slab) { teed.push_back(std::move(slab)); }};
  }

  std::vector<KvSlab> truth(int length) {
    const auto reference = make_reference_backend()->load(model, {.step_tokens = length});
    reference->open(1, std::nullopt);
    Item item = part(0, length);
    item.tee = nullptr;
    run_item(*reference, all, item);
    return held(*reference);
  }

  static std::vector<KvSlab> held(Runner& runner, SeqId seq = 1) {
    std::vector<KvSlab> kv;
    runner.export_kv(seq, {0, runner.length(seq)},
                     [&](KvSlab slab) { kv.push_back(std::move(slab)); });
    return kv;
  }

  static double error(const std::vector<KvSlab>& actual, const std::vector<KvSlab>& expected) {
    if (actual.size() != expected.size() || actual[0].tokens != expected[0].tokens) return 1;
    const std::vector<float> logits(5);
    return compare({actual, logits}, {expected, logits}).worst_kv();
  }

  // Points `matrix` at a copy of itself times `factor`.
  void scale(Matrix& matrix, float factor) {
    Buffer& copy = model->converted.emplace_back(sizeof(float) * matrix.rows * matrix.cols);
    const std::span values(copy.as<float>(), copy.size() / sizeof(float));
    convert(matrix.data, matrix.type, values.data(), DType::kF32, values.size());
    for (float& value : values) value *= factor;
    matrix.type = DType::kF32;
    matrix.data = copy.data();
  }

  const test::TempDir dir;
  CoreMlOptions options = {{.chunk = 32, .context = 100, .layers_per_package = 2}, dir.path()};
  std::shared_ptr<Model> model;
  Range all;
  std::vector<Token> prompt;
  std::vector<KvSlab> teed;
  std::vector<PrefillStatistics> steps;
};

TEST_F(Driver, AgreesOnEveryFamilyInEveryForm) {
  for (const char* family : test::kFamilies) {
    use(family);
    const std::vector<KvSlab> expected = truth(90);
    for (const auto attention :
         {ExportOptions::Attention::kGrouped, ExportOptions::Attention::kHeadByHead}) {
      for (const auto& [weights, most] : kErrors) {
        options.shape.attention = attention;
        options.shape.weights = weights;
        teed.clear();
        ASSERT_EQ(run_item(*load(), all, part(0, 90)).error, "");
        EXPECT_LE(error(teed, expected), most) << family << " " << options.shape.weights_name();
      }
    }
  }
}

TEST_F(Driver, PromptsAroundChunkAndContextEdges) {
  const auto runner = load();
  EXPECT_EQ(runner->capacity().context, 100);
  EXPECT_EQ(runner->capacity().step_tokens, 100);
  for (const int length : {1, 31, 32, 33, 64, 97, 99, 100}) {
    runner->truncate(1, 0);
    ASSERT_EQ(run_item(*runner, all, part(0, length)).error, "");
    EXPECT_LE(error(held(*runner), truth(length)), kF16Error) << length;
    const int chunks = ceil_div(length, 32);
    EXPECT_EQ(steps.back().calls, 2 * chunks);
    EXPECT_EQ(steps.back().tokens, length);
    EXPECT_EQ(steps.back().padded_tokens, 32 * chunks - length);
  }
  EXPECT_THAT(run_item(*runner, all, part(100, 101)).error, HasSubstr("context of 100"));
  EXPECT_EQ(load({.context = 40})->capacity().context, 40);
  EXPECT_EQ(load({.context = 400})->capacity().context, 100);
}

TEST_F(Driver, ContinuesFromAnyPosition) {
  options.shape.chunk = 7;
  options.shape.context = 96;
  const std::vector<KvSlab> expected = truth(96);
  for (const int start : {1, 45, 95}) {
    const auto runner = load();
    for (const KvSlab& slab : truth(start)) ASSERT_TRUE(runner->import_kv(1, slab));
    ASSERT_EQ(run_item(*runner, all, part(start, 96)).error, "");
    EXPECT_LE(error(held(*runner), expected), kF16Error) << start;

    runner->open(2, Prefix{1, start});
    runner->close(1);
    ASSERT_EQ(run_item(*runner, all, part(start, 96, 2)).error, "");
    runner->truncate(2, 50);
    ASSERT_EQ(run_item(*runner, all, part(50, 96, 2)).error, "");
    EXPECT_LE(error(held(*runner, 2), expected), kF16Error) << start;
  }
}

TEST_F(Driver, PausesBetweenLayerGroups) {
  const auto runner = load();
  ASSERT_EQ(runner->capacity().layer_group, 2);
  for (const Range layers : {Range{0, 2}, Range{2, 3}}) {
    ASSERT_EQ(run_item(*runner, layers, part(0, 40)).error, "");
    ASSERT_EQ(run_item(*runner, layers, part(40, 75)).error, "");
    EXPECT_EQ(teed.size(), 2 * layers.end);
  }
  EXPECT_LE(error(held(*runner), truth(75)), kF16Error);
}

TEST_F(Driver, RefusesOutputsAndKeepsToItsMemory) {
  const std::size_t position = model->spec.position_bytes();
  const auto runner = load({.kv_bytes = 50 * position});
  Item item = part(0, 30);
  item.outputs = 1;
  EXPECT_THAT(run_item(*runner, all, item).error, HasSubstr("only prefills"));
  ASSERT_EQ(run_item(*runner, all, part(0, 30)).error, "");
  runner->open(2, std::nullopt);
  EXPECT_EQ(run_item(*runner, all, part(0, 30, 2)).status, ItemResult::Status::kOutOfMemory);
  runner->close(1);
  EXPECT_EQ(runner->free_kv_bytes(), 50 * position);
}

TEST_F(Driver, NormsAResidualThatF16CouldNotHold) {
  scale(model->layers[0].mlp.down, 32000);
  ASSERT_EQ(run_item(*load(), all, part(0, 40)).error, "");
  EXPECT_GT(steps.back().largest_activation / kBranchScale, 80000);
  EXPECT_LE(error(teed, truth(40)), kF16Error);
}

TEST_F(Driver, ScalesTheHiddenStateByWhatItsNormsAllow) {
  use("gemma3");
  for (float& gain : model->layers[0].feed_forward_output_norm) gain *= 3e5F;
  ASSERT_EQ(run_item(*load(), all, part(0, 12)).error, "");
  EXPECT_LE(error(teed, truth(12)), kF16Error);
}

TEST_F(Driver, GoesThroughEachCapacityAndAroundAWindow) {
  options.shape = {.chunk = 8, .context = 800, .layers_per_package = 2};
  prompt = test::random_tokens(1, 800, model->spec.vocab);
  ASSERT_THAT(make_layout(*model, options.shape).pasts, testing::ElementsAre(96, 480, 800));
  const auto runner = load();
  for (const Range tokens : {Range{0, 301}, Range{301, 303}, Range{303, 800}})
    ASSERT_EQ(run_item(*runner, all, part(tokens.begin, tokens.end)).error, "");
  EXPECT_LE(error(held(*runner), truth(800)), kF16Error);
}

TEST_F(Driver, EndsAPromptAsLongAsAnAxis) {
  options.shape = {.chunk = 32, .context = kMaxAxis};
  model->spec.context = kMaxAxis;
  prompt = test::random_tokens(1, kMaxAxis, model->spec.vocab);
  constexpr int kStart = kMaxAxis - 75;
  const auto reference = make_reference_backend()->load(model, {.step_tokens = 75});
  const auto runner = load();
  reference->open(1, std::nullopt);
  for (int layer = 0; layer < all.end; ++layer) {
    const KvSlab slab =
        KvSlab::allocate(layer, {0, kStart}, DType::kF32, model->spec.kv_width(layer));
    const std::span numbers(reinterpret_cast<float*>(slab.data.get()),
                            slab.bytes() / sizeof(float));
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = 4 * random_unit(layer, i) - 2;
    ASSERT_TRUE(reference->import_kv(1, slab) && runner->import_kv(1, slab));
  }
  ASSERT_EQ(run_item(*reference, all, part(kStart, kMaxAxis)).error, "");
  const std::vector<KvSlab> expected = std::exchange(teed, {});
  ASSERT_EQ(run_item(*runner, all, part(kStart, kMaxAxis)).error, "");
  EXPECT_LE(error(teed, expected), kF16Error);
}

TEST_F(Driver, CutsAWideMlpIntoBlocks) {
  Config config = read_config(test::fixture("families/qwen2"));
  for (LayerSpec& layer : config.spec.layers) std::get<MlpSpec>(layer.feed_forward).width = 17000;
  model = std::const_pointer_cast<Model>(load_model({}, config, {.random = true}));
  options.reports.warn = [](const std::string& line) { ADD_FAILURE() << line; };
  ASSERT_EQ(run_item(*load(), all, part(0, 9)).error, "");
  EXPECT_LE(error(teed, truth(9)), kF16Error);
}

// The hardware has no NaN, so an infinity can turn into a plausible number. Each matrix in turn
// is made large enough to overflow, but not in `reference`. The item must then fail, or be right.
TEST_F(Driver, CatchesAnOverflowAnywhere) {
  options.shape.layers_per_package = 6;
  int caught = 0;
  for (const char* family : {"qwen3", "gemma4_edge", "qwen3_5", "lfm2"}) {
    use(family);
    for (int layer = 0; layer < 2; ++layer) {
      for (const Matrix* original : model->layers[layer].matrices()) {
        Matrix& matrix = const_cast<Matrix&>(*original);
        const Matrix before = matrix;
        std::vector<float> row(matrix.cols);
        matrix.read_row(0, row.data());
        scale(matrix, 5e4F / std::ranges::max(row));
        teed.clear();
        if (const std::string fault = run_item(*load(), all, part(0, 12)).error; fault.empty()) {
          EXPECT_LE(error(teed, truth(12)), 0.05) << family << ", layer " << layer;
        } else {
          EXPECT_THAT(fault, HasSubstr("fp16 overflow"));
          ++caught;
        }
        matrix = before;
      }
    }
  }
  EXPECT_GT(caught, 40);
}

TEST_F(Driver, FailsOnOverflowAndHandsOverOnlyEarlierGroups) {
  options.shape.layers_per_package = 1;
  scale(model->layers[1].mlp.down, 200000);
  const auto runner = load();
  EXPECT_THAT(run_item(*runner, all, part(0, 40)).error,
              HasSubstr("fp16 overflow or NaN in layers 1"));
  EXPECT_EQ(teed.size(), 1);
  EXPECT_EQ(runner->length(1), 0);
}

TEST_F(Driver, FailsOnOverflowInTheLastValues) {
  scale(model->layers[2].attention.v, 100000);
  EXPECT_THAT(run_item(*load(), all, part(0, 5)).error, HasSubstr("fp16 overflow"));
  EXPECT_EQ(teed.size(), 2);
}

TEST_F(Driver, NeverPassesOnImportedOverflow) {
  const auto runner = load();
  const std::vector<KvSlab> prefix = truth(10);
  const float huge = 1e6F;
  convert(&huge, DType::kF32, prefix[1].key(9), DType::kF32, 1);
  for (const KvSlab& slab : prefix) ASSERT_TRUE(runner->import_kv(1, slab));
  EXPECT_THAT(run_item(*runner, all, part(10, 20)).error, HasSubstr("fp16 overflow"));
  EXPECT_THAT(test::error_of([&] { held(*runner); }), HasSubstr("fp16 overflow"));
  runner->truncate(1, 9);
  ASSERT_EQ(run_item(*runner, all, part(9, 20)).error, "");
  EXPECT_LE(error(held(*runner), truth(20)), kF16Error);
}

TEST_F(Driver, PaddingComputesNothingOfItsOwn) {
  ASSERT_EQ(run_item(*load(), all, part(0, 1)).error, "");
  options.shape.chunk = 1;
  ASSERT_EQ(run_item(*load(), all, part(0, 1)).error, "");
  EXPECT_EQ(steps[0].padded_tokens, 31);
  EXPECT_EQ(steps[1].padded_tokens, 0);
  EXPECT_EQ(steps[0].largest_activation, steps[1].largest_activation);
}

// The simulator, but for one prediction that throws.
class Flaky : public Executor {
 public:
  explicit Flaky(int good_calls) : good_calls_(good_calls) {}

  std::unique_ptr<LoadedPackage> load(const std::filesystem::path& path,
                                      const std::string& function) override {
    auto package = std::make_unique<Counted>();
    package->real = make_simulator(1)->load(path, function);
    package->good_calls = &good_calls_;
    return package;
  }

 private:
  struct Counted : LoadedPackage {
    bool has_input(const std::string& name) const override { return real->has_input(name); }
    void write(const std::string& name, Range columns, std::span<const Half> numbers) override {
      real->write(name, columns, numbers);
    }
    void predict(const Outputs& outputs) override {
      if ((*good_calls)-- == 0) fail("the device is busy");
      real->predict(outputs);
    }
    std::unique_ptr<LoadedPackage> real;
    int* good_calls = nullptr;
  };

  int good_calls_;
};

TEST_F(Driver, RecoversFromAFailedPrediction) {
  const auto runner = make_prefill_runner(model, {}, options, std::make_unique<Flaky>(3));
  runner->open(1, std::nullopt);
  EXPECT_EQ(run_item(*runner, all, part(0, 50)).error, "the device is busy");
  EXPECT_EQ(teed.size(), 2);
  runner->truncate(1, 0);
  ASSERT_EQ(run_item(*runner, all, part(0, 50)).error, "");
  EXPECT_LE(error(held(*runner), truth(50)), kF16Error);
}

}  // namespace
}  // namespace pd::coreml

// Who gets which layers. The conformance suite runs them.

#include "device/spread.h"

#include "base/error.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// A device that can only be asked about its memory.
class Sized : public Backend {
 public:
  Sized(std::string memory, std::size_t free) : memory_(std::move(memory)), free_(free) {}

  std::string name() const override { return "sized"; }
  bool uses_host_threads() const override { return false; }
  std::vector<DeviceInfo> devices() const override { return {{name(), true}}; }
  Features features() const override { return Features::all(); }
  MemoryNeed memory_need(const Model& model, int /*index*/) const override {
    return {memory_, model.bytes(), free_};
  }
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> /*model*/,
                               const RunnerOptions& /*options*/) const override {
    fail("it was loaded");
  }

 private:
  std::string memory_;
  std::size_t free_;
};

// Each memory is given as a share of the model's size.
std::vector<std::string> spread(const Model& model,
                                const std::vector<std::pair<std::string, double>>& memories) {
  std::vector<SpreadDevice> devices;
  devices.reserve(memories.size());
  for (const auto& [memory, share] : memories) {
    const auto free = static_cast<std::size_t>(share * static_cast<double>(model.bytes()));
    devices.push_back({"device", std::make_shared<Sized>(memory, free)});
  }
  std::vector<std::string> layers;
  for (const Holding& one : make_spread_backend(devices)->holdings(model, {.kv_bytes = 1000})) {
    EXPECT_LE(one.need.bytes, one.need.free);
    layers.push_back(one.what);
  }
  return layers;
}

TEST(Spread, CardsTakeWhatTheyHoldAndTheHostTheRest) {
  const auto model = family_model("llama2");
  model->spec.layers.resize(20, model->spec.layers.front());
  model->layers.resize(20, model->layers.front());
  model->embedding.rows = model->head.rows = 1;
  EXPECT_THAT(spread(*model, {{kHostMemory, 9}, {kHostMemory, 9}}),
              ElementsAre("layers 0 to 9", "layers 10 to 19"));
  EXPECT_THAT(spread(*model, {{"card", 0.29}, {kHostMemory, 9}}),
              ElementsAre("layers 0 to 4", "layers 5 to 19"));
  EXPECT_THAT(spread(*model, {{kHostMemory, 9}, {"card", 0.29}}),
              ElementsAre("layers 0 to 14", "layers 15 to 19"));
  EXPECT_THAT(spread(*model, {{"large", 0.9}, {"small", 0.3}}),
              ElementsAre("layers 0 to 14", "layers 15 to 19"));
  EXPECT_THAT(error_of([&] { spread(*model, {{"card", 0.4}, {kHostMemory, 0.5}}); }),
              testing::AllOf(HasSubstr("does not fit"), HasSubstr("for its weights"),
                             HasSubstr("card has")));
}

TEST(Spread, ALayerStaysWithTheKvThatItReads) {
  const auto model = family_model("llama2");
  model->spec.layers.resize(6, model->spec.layers.front());
  model->layers.resize(6, model->layers.front());
  model->spec.attention(5).kv_from = 1;
  EXPECT_THAT(spread(*model, {{kHostMemory, 9}, {kHostMemory, 9}, {kHostMemory, 9}}),
              ElementsAre("layers 0 to 0", "layers 1 to 5"));
}

}  // namespace
}  // namespace pd::test

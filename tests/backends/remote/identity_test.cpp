#include "backends/remote/identity.h"

#include <nlohmann/json.hpp>

#include "model/quantiser.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::remote {
namespace {

using testing::HasSubstr;

Config sound_config() { return read_config(test::fixture("quantised/whole_blocks")); }

Json described(const Config& config = sound_config(),
               const WeightOptions& options = {.random = true}) {
  return Json::parse(describe_model(*load_model({}, config, options)).dump());
}

TEST(Identity, AnotherTypeOrQuantisationIsTheSameModel) {
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    EXPECT_EQ(find_mismatch(described(), described(sound_config(), {.type = type, .random = true})),
              "");
  }
  for (const int bits : {8, 4}) {
    const auto model = std::const_pointer_cast<Model>(
        load_model({}, sound_config(), {.bits = bits, .random = true}));
    EXPECT_EQ(find_mismatch(described(), describe_model(*model)), "");
    // As if the file itself were quantised.
    for (auto& [name, stored] : model->stored) {
      if (stored.rows == 1) continue;
      stored = Matrix::of(*model->quantisers.emplace_back(make_quantiser(stored, bits)),
                          stored.rows, stored.cols);
    }
    EXPECT_EQ(find_mismatch(described(), describe_model(*model)), "");
    Config other = sound_config();
    other.initializer_range *= 2;
    EXPECT_THAT(find_mismatch(described(other), describe_model(*model)),
                HasSubstr("weights differ"));
  }
}

TEST(Identity, EachDifferenceIsNamed) {
  const auto mismatch = [](const std::function<void(Config&)>& change) {
    Config config = sound_config();
    change(config);
    return find_mismatch(described(), described(config));
  };
  EXPECT_THAT(mismatch([](Config& c) { c.initializer_range *= 1.03F; }),
              HasSubstr("weights differ, first in model."));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.rope.frequencies.back() *= 1.01F; }),
              HasSubstr("RoPE"));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.vocab += 1; }), HasSubstr("vocab is"));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.windows[0] += 9; }), HasSubstr("windows"));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.norm_eps *= 10; }), HasSubstr("epsilon"));
  EXPECT_EQ(mismatch([](Config& c) { c.spec.context *= 2; }), "");
}

TEST(Identity, Fuzz) {
  test::Mutator mutator;
  const Json ours = described();
  const std::string sound = ours.dump();
  int mismatches = 0;
  for (int i = 0; i < 300; ++i) {
    const std::string text = mutator.json(sound);
    mutator.attempt(text,
                    [&] { mismatches += !find_mismatch(ours, parse_json(text, "it")).empty(); });
  }
  EXPECT_GT(mismatches, 30);
}

}  // namespace
}  // namespace pd::remote

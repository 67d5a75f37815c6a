#include "backends/remote/identity.h"

#include <nlohmann/json.hpp>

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

TEST(Identity, EachDifferenceIsNamed) {
  const auto mismatch = [](const std::function<void(Config&)>& change) {
    Config config = sound_config();
    change(config);
    return find_mismatch(described(), described(config));
  };
  EXPECT_THAT(mismatch([](Config& c) { c.initializer_range *= 1.03F; }),
              HasSubstr("weights differ, first in model."));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.ropes[0].frequencies.back() *= 1.01F; }),
              HasSubstr("ropes.0.frequencies"));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.vocab += 1; }), HasSubstr("vocab is"));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.attention(0).window += 9; }),
              HasSubstr("layers.0.mixer.window is 9 there and 0"));
  EXPECT_THAT(mismatch([](Config& c) { c.spec.norm_eps *= 10; }), HasSubstr("norm_eps"));
  EXPECT_EQ(mismatch([](Config& c) { c.spec.context *= 2; }), "");
}

TEST(Identity, AWorkerWithQ8KvIsACoarserPeer) {
  Config config = sound_config();
  config.spec.kv_type = KvType::kQ8;
  const Json q8 = described(config);
  EXPECT_EQ(find_mismatch(q8, q8), "");
  EXPECT_EQ(find_mismatch(q8, described()), "");
  EXPECT_THAT(find_mismatch(described(), q8), HasSubstr("--kv q8"));
  EXPECT_EQ(find_mismatch(described(), q8, /*allow_coarser=*/true), "");
}

// Random rows do not depend on how many there are.
TEST(Identity, OneSideMayLackTheLastRowsOfTheEmbedding) {
  const auto with = [](int vocab) {
    Config config = sound_config();
    config.spec.vocab = vocab;
    return described(config);
  };
  EXPECT_EQ(find_mismatch(with(256), with(320)), "");
  EXPECT_EQ(find_mismatch(with(320), with(256)), "");
  // In these, some rows that both have would go uncompared.
  EXPECT_THAT(find_mismatch(with(257), with(320)), HasSubstr("vocab is 320 there and 257 here"));
  EXPECT_THAT(find_mismatch(with(256), with(384)), HasSubstr("vocab is"));

  const auto model = load_model({}, sound_config(), {.random = true});
  *const_cast<std::byte*>(model->embedding.row(255)) ^= std::byte{1};
  EXPECT_THAT(find_mismatch(with(256), describe_model(*model)), HasSubstr("embed_tokens"));
}

TEST(Identity, CoversEveryExpert) {
  const auto model =
      load_model({}, read_config(test::fixture("families/gpt_oss")), {.random = true});
  const Json sound = describe_model(*model);
  int parts = 0;
  for (const auto& [name, stored] : model->stored) {
    if (!name.starts_with("model.layers.1.mlp.experts.up_proj")) continue;
    auto* byte = const_cast<std::byte*>(stored.data);
    *byte ^= std::byte{1};
    EXPECT_THAT(find_mismatch(sound, describe_model(*model)), HasSubstr(name));
    *byte ^= std::byte{1};
    ++parts;
  }
  EXPECT_EQ(parts, 2 * 6);
}

TEST(Identity, Fuzz) {
  test::Mutator mutator;
  const Json ours = described();
  int mismatches = 0;
  // The second is compared by its samples, and the first by its hashes.
  Json sampled = ours;
  for (Json& tensor : sampled["weights"]) {
    tensor.erase("digits");
    tensor.update({{"type", "q8_0"}, {"errors", std::vector(64, 1e-3)}, {"strays", 0.01}});
  }
  for (const std::string& sound : {ours.dump(), sampled.dump()}) {
    ASSERT_EQ(find_mismatch(ours, Json::parse(sound)), "");
    for (int i = 0; i < 300; ++i) {
      const std::string text = mutator.json(sound);
      mutator.attempt(text,
                      [&] { mismatches += !find_mismatch(ours, parse_json(text, "it")).empty(); });
    }
  }
  EXPECT_GT(mismatches, 30);
}

}  // namespace
}  // namespace pd::remote

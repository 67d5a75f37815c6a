#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "device/runner.h"
#include "model/model.h"

namespace pd::test {

// The folders of tests/families: small models with awkward sizes. These are plain transformers,
// which every device runs,
inline constexpr std::array kFamilies = {"llama1", "llama2", "llama3", "mistral",
                                         "qwen2",  "qwen3",  "wide"};

// and these have a transformer's every Feature between them.
inline constexpr std::array kFeatureFamilies = {"gemma3",       "gemma4_edge", "gemma4_moe",
                                                "gpt_oss",      "granitemoe",  "ministral3",
                                                "muse_glimmer", "phi3",        "qwen3_moe"};

// These have the rest: recurrent layers, latent attention, and their kinds of expert.
inline constexpr std::array kHybridFamilies = {
    "lfm2", "qwen3_5", "nemotron_h", "qwen3_next", "granite_hybrid", "lfm2_moe", "glm4_moe_lite"};

// The first two lists.
std::vector<const char*> all_families();

// With its random weights. A test may change it before giving it to a runner.
std::shared_ptr<Model> family_model(const std::string& name);

// The same, for comparing devices, and quantised to `bits` unless that is 0. Rounding would tip
// near ties between random experts, so here each token's scores are far apart. Biased experts are
// also pushed past their clamps.
std::shared_ptr<Model> steady_model(const std::string& name, int bits = 0);

std::vector<Token> random_tokens(std::uint64_t seed, int count, int vocab);

// Submits a step of one item and collects it.
ItemResult run_item(Runner& runner, Range layers, Item item);

// Checkpoints up to `length` that let a model with windows, but no states, go back anywhere.
Positions every_page(int length);

// What `reference` makes of a whole sequence.
struct Truth {
  Truth(const std::shared_ptr<const Model>& model, const std::vector<Token>& tokens);

  std::vector<std::vector<float>> logits;  // [positions]
  std::vector<KvSlab> kv;                  // as kv_at gives it for the end

  std::vector<KvSlab> kv_before(int position) const;

 private:
  std::shared_ptr<const Model> model_;
  std::vector<Token> tokens_;
  std::shared_ptr<Runner> runner_;
};

}  // namespace pd::test

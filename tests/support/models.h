#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "device/runner.h"
#include "model/model.h"

namespace pd::test {

// The folders of tests/families: small models with awkward sizes that between them have every
// feature of every family.
inline constexpr std::array kFamilies = {"llama1", "llama2", "llama3", "mistral",
                                         "qwen2",  "qwen3",  "wide"};

// With its random weights. A test may change it before giving it to a runner.
std::shared_ptr<Model> family_model(const std::string& name);

std::vector<Token> random_tokens(std::uint64_t seed, int count, int vocab);

// Submits a step of one item and collects it.
ItemResult run_item(Runner& runner, Range layers, Item item);

// What `reference` makes of a whole sequence.
struct Truth {
  Truth(const std::shared_ptr<const Model>& model, const std::vector<Token>& tokens);

  std::vector<std::vector<float>> logits;  // [positions]
  std::vector<KvSlab> kv;                  // [layers]

  std::vector<KvSlab> kv_before(int position) const;
};

}  // namespace pd::test

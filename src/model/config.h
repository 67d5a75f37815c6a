#pragma once

#include <filesystem>
#include <vector>

#include "base/numbers.h"
#include "base/types.h"
#include "model/spec.h"

namespace pd {

// How the model's makers ask for it to be sampled. If they do not say, it is sampled as llama.cpp
// would, since a small model that always takes its likeliest token soon repeats itself.
struct GenerationDefaults {
  std::vector<Token> eos;  // from both files
  float temperature = 0.8F;
  int top_k = 40;
  float top_p = 0.95F;
  float min_p = 0;
  float repeat_penalty = 1;
};

struct Config {
  ModelSpec spec;
  DType dtype = DType::kBF16;  // as config.json declares it; stored tensors carry their own
  float initializer_range = 0;
  GenerationDefaults generation;
};

// Reads config.json and any generation_config.json, or the metadata if given a GGUF file instead.
// Throws Error, naming the key, for a family or a feature that ModelSpec cannot express.
Config read_config(const std::filesystem::path& folder);

}  // namespace pd

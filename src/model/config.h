#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/numbers.h"
#include "base/types.h"
#include "model/pooling.h"
#include "model/roles.h"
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
  std::vector<Token> suppressed;  // never chosen; some may lie past the vocabulary
};

// Longrope has one RoPE for contexts up to the original one, and another for longer ones.
struct ShortRope {
  int context = 0;
  int index = 0;  // of the long one, in ModelSpec::ropes
  Rope rope;
};

struct Config {
  ModelSpec spec;
  DType dtype = DType::kBF16;  // as config.json declares it; stored tensors carry their own
  float initializer_range = 0;
  GenerationDefaults generation;
  std::optional<Pooling> pooling;  // of an embedding model

  TensorTable tensors = usual_tensors();
  float logit_scale = 1;            // goes into the final norm's weights
  bool stored_head_unties = false;  // if the file has a head, it is used whatever the spec says
  std::optional<ShortRope> short_rope;

  // Chooses longrope's factors, once, by the context that will be served: 0 for the model's own.
  // No result then depends on how long a sequence is, or on how it is cut into steps.
  void fit_context(int context);
  // Makes it an embedding model, and so drops all that its files say of a head.
  void embed_with(Pooling how);
};

// Reads config.json and any generation_config.json, or the metadata if given a GGUF file instead.
// Throws Error, naming the key, for a family or a feature that ModelSpec cannot express.
Config read_config(const std::filesystem::path& folder);

}  // namespace pd

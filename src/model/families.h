#pragma once

#include <span>
#include <string_view>

#include "model/roles.h"

namespace pd {

// How a family's Hugging Face folder says what the model is.
struct ModelFamily {
  // Which layers have a window, if there is one and the config has no layer_types.
  enum class Windows {
    kAll,
    kUpper,             // from max_window_layers on
    kPeriodic,          // all but the last of each sliding_window_pattern
    kPeriodicFromLast,  // the same, with the periods counted back from the last layer
    kWithoutRope,
  };

  std::string_view model_type;
  std::string_view wrapper;  // the model_type of a multimodal config that has it as text_config
  // A JSON object: the family's keys beyond the sizes that all have, with transformers' defaults.
  // A feature's key counts only if it is here.
  std::string_view keys;

  // What it has without saying so.
  Windows windows = Windows::kAll;
  bool last_layer_is_full = false;
  bool rope_by_layer_type = false;
  bool qkv_bias = false;
  bool qk_norm = false;
  bool v_norm = false;
  bool unscaled_scores = false;
  bool sinks = false;
  bool gated_attention = false;
  bool output_norms = false;
  bool layer_scale = false;
  bool embedding_norm = false;
  bool embedding_scale = false;  // by the root of the hidden size
  bool expert_bias = false;

  TensorTable tensors = usual_tensors();
};

std::span<const ModelFamily> model_families();

}  // namespace pd

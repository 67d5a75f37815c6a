#pragma once

#include <span>
#include <string_view>

#include "model/config_rules.h"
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
  // A JSON object from its own spellings to the keys that they stand for, and override.
  std::string_view spellings = "{}";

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
  Hybrid hybrid = Hybrid::kNone;
  bool half_layers = false;    // each is a mixer or a feed-forward, and none has RoPE
  bool norm_by_group = false;  // Mamba's; otherwise it is over all the heads
  bool sigmoid_router = false;
  bool gated_shared_expert = false;

  TensorTable tensors = usual_tensors();
};

std::span<const ModelFamily> model_families();

// For the tables: those of them with a hybrid, and the usual places of experts.
std::vector<ModelFamily> make_hybrid_families();
TensorPlaces fused_experts(const std::string& gate_up, const std::string& down);
TensorPlaces experts_under(const std::string& module, const char* gate = "gate_proj",
                           const char* up = "up_proj", const char* down = "down_proj");
TensorPlaces granite_experts();

}  // namespace pd

#pragma once

#include <initializer_list>
#include <string>
#include <vector>

// What each tensor is for, and tables that say where a kind of file keeps it.
namespace pd {

enum class Role {
  kEmbedding,
  kFinalNorm,
  kHead,

  kMixerNorm,
  kMixerOutputNorm,
  kFeedForwardNorm,
  kFeedForwardOutputNorm,
  kLayerScale,

  kQuery,
  kKey,
  kValue,
  kQueryBias,
  kKeyBias,
  kValueBias,
  kQueryNorm,
  kKeyNorm,
  kSinks,
  kAttentionGate,
  kAttentionOut,
  kAttentionOutBias,

  kGate,
  kUp,
  kDown,

  kRouter,
  kRouterBias,
  kExpertGate,
  kExpertUp,
  kExpertDown,
  kExpertGateBias,
  kExpertUpBias,
  kExpertDownBias,
  // With a dense MLP beside the experts.
  kRouterNorm,
  kExpertScales,
  kExpertsNorm,
  kExpertsOutputNorm,
  kDenseOutputNorm,

  // See LayerInputSpec. The first three are each one tensor for all layers.
  kInputTable,
  kInputProjection,
  kInputNorm,
  kInputGate,
  kInputOut,
  kInputOutNorm,
};

// One place where a file may keep a role.
struct TensorPlace {
  enum Form {
    kWhole,
    kPlusOne,      // a norm's weight, less 1
    kOnes,         // no tensor: a norm without weights
    kFused,        // the rows of queries, keys and values, or of gate and up, one after the other
    kAlternating,  // the rows of gate and up in turn
  };

  Role role = Role::kEmbedding;
  // "$" stands for the model's prefix, "@" for that and the layer's, and "*" for an expert's
  // number. Without a "*", the experts are stacked in one tensor, as its first dimension.
  std::string name;
  Form form = kWhole;
  bool transposed = false;  // [in, out], unless it is stored in quantised blocks
};

using TensorPlaces = std::vector<TensorPlace>;

struct TensorTable {
  std::vector<std::string> prefixes;  // the one that the embedding has is the model's
  std::string layer_prefix;           // before the layer's number and a dot
  TensorPlaces places;                // a role is in the first of its places that the file has

  // With the places of `own` instead of ours, for each role that they have.
  TensorTable with(std::initializer_list<TensorPlaces> own) const;
};

// Llama's names in a Hugging Face folder, and a name for every other role.
const TensorTable& usual_tensors();

// What a tensor is called wherever models are compared: its first name in usual_tensors().
std::string usual_name(Role role, int layer);

}  // namespace pd

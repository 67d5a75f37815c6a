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

  // See LatentAttentionWeights. The output matrix is kAttentionOut.
  kQueryDown,
  kQueryDownNorm,
  kQueryPlain,
  kQueryRope,
  kLatent,
  kLatentNorm,
  kKeyRope,
  kKeyUp,
  kValueUp,

  // See RecurrentWeights.
  kRecurrentQuery,
  kRecurrentKey,
  kRecurrentValue,
  kRecurrentGate,
  kStep,
  kStrength,
  kConv,
  kConvBias,
  kStepBias,
  kRate,
  kSkip,
  kRecurrentNorm,
  kRecurrentOut,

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
  kChoiceBias,
  kSharedGate,
  kSharedUp,
  kSharedDown,
  kSharedExpertGate,  // the vector that weighs the shared expert's result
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

  // See Model::Join.
  kJoin,
  kJoinEmbeddingNorm,
  kJoinHiddenNorm,
  kPredictionNorm,
};

// One place where a file may keep a role.
struct TensorPlace {
  enum Form {
    kWhole,
    kPlusOne,      // a norm's weight, less 1
    kOnes,         // no tensor: a norm without weights
    kZeros,        // no tensor: a bias that the model lacks
    kFused,        // the rows of queries, keys and values, or of gate and up, one after the other
    kAlternating,  // the rows of gate and up in turn
    // The rows of all the roles that have this place's name, in the table's order.
    kJoined,
    // The same, for those that come first and take turns: each one's part for head 0, and so on.
    kByHead,
    kPlusOneUnlessMlx,  // mlx-lm adds the 1 when it converts the model
    kNegativeExp,       // the logarithm of minus the value
  };

  Role role = Role::kEmbedding;
  // "$" stands for the model's prefix, "@" for that and the layer's, and "*" for an expert's
  // number. Without a "*", the experts are stacked in one tensor, as its first dimension.
  std::string name;
  Form form = kWhole;
  bool transposed = false;  // [in, out], unless it is stored in quantised blocks
  bool paired = false;      // in each head's rows, the two of a RoPE pair are neighbours
};

using TensorPlaces = std::vector<TensorPlace>;

struct TensorTable {
  std::vector<std::string> prefixes;  // the one that the embedding has is the model's
  std::string layer_prefix;           // before the layer's number and a dot
  TensorPlaces places;                // a role is in the first of its places that the file has
  // What "@" stands for in a prediction head that we can run, with "{}" for the count of layers.
  std::string prediction_layer;

  // With the places of `own` instead of ours, for each role that they have.
  TensorTable with(std::initializer_list<TensorPlaces> own) const;
  TensorTable with_prediction_head(std::string layer, const TensorPlaces& own) const;
};

// Llama's names in a Hugging Face folder, and a name for every other role.
const TensorTable& usual_tensors();

// The places of roles that share one tensor, in the order of its rows.
TensorPlaces joined_in(const std::string& name, std::initializer_list<Role> roles,
                       TensorPlace::Form form = TensorPlace::kJoined);

// What a tensor is called wherever models are compared: its first name in usual_tensors().
std::string usual_name(Role role, int layer);

}  // namespace pd

#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "model/model.h"

namespace pd::cpu {

// A matrix as the kernels read it: plain numbers where they lie, or a quantised one's panels. One
// that has none is packed anew for each product.
struct Weight {
  Matrix matrix;
  std::span<const float> bias;  // [matrix.rows], or empty
  const std::byte* panels = nullptr;
};

// Puts the weights one after the other, as host_bytes says, and gives their files' memory back.
void pack_weights(std::span<Weight* const> weights, int lanes, int threads, std::byte* block);

// A model's matrices, ready for kernels of one vector width. Immutable, so runners share it.
// The file's memory is given back as its rows are packed, so only one copy is ever resident.
class Weights {
 public:
  struct Mlp {
    Weight gate, up, down;
  };
  struct Latent {
    Weight q_down, q_plain, q_rope, latent, k_rope, out;
    std::vector<Weight> k_up, v_up;
  };
  struct Recurrent {
    Weight q, k, v, gate, step, strength, out;
  };
  // As in LayerWeights, but `v` is empty where the values are the keys.
  struct Layer {
    Weight q, k, v, gate, out;
    Latent latent;
    Recurrent recurrent;
    Mlp mlp;
    Weight router, shared_gate;
    std::vector<Mlp> experts;
    Weight input_projection, input_gate, input_out;
  };

  // A prediction head shares the packed head of its `target`. If memory is short, only some
  // matrices are packed, and the rest are paged from their file.
  Weights(std::shared_ptr<const Model> model, int lanes, int threads,
          std::shared_ptr<const Weights> target = nullptr);

  const Model& model() const { return *model_; }
  const Layer& layer(int index) const { return layers_[index]; }
  const Weight& head() const { return head_; }
  const Weight& join() const { return join_; }
  std::size_t packed_bytes() const { return panels_.size(); }

 private:
  std::shared_ptr<const Model> model_;
  std::vector<Layer> layers_;
  std::shared_ptr<const Weights> target_;
  Weight head_, join_;
  Buffer panels_;
};

}  // namespace pd::cpu

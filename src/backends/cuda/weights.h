#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/offloading.h"
#include "backends/cuda/uploader.h"
#include "model/model.h"

namespace pd::cuda {

// A model's weights on the current device, fused. As in LayerWeights, what a layer does not have is
// null or empty.
class DeviceWeights {
 public:
  struct Attention {
    const float* bias = nullptr;  // of the queries, keys and values
    const float* q_norm = nullptr;
    const float* k_norm = nullptr;
    const float* sinks = nullptr;
  };

  struct Latent {
    Projection q_down;
    const float* q_norm = nullptr;
    Projection q;  // q_plain, then q_rope
    const float* latent_norm = nullptr;
    Projection k_up, v_up;  // with a head as an expert
  };

  struct Recurrent {
    Projection steps;  // step and strength, unless they are stored like the rest and follow that
    const float* conv = nullptr;
    const float* conv_bias = nullptr;
    const float* step_bias = nullptr;
    const float* rate = nullptr;
    const float* skip = nullptr;
    const float* norm = nullptr;
  };

  // One MLP, or all of a layer's experts.
  struct Mlp {
    Projection gate_up;  // a row of any gate, a row of up, and so on
    Projection down;
    const float* gate_up_bias = nullptr;  // both are [experts][the projection's rows]
    const float* down_bias = nullptr;
  };

  struct Experts {
    Projection router;  // in f32, with any shared_gate as one more row
    const float* router_bias = nullptr;
    const float* choice_bias = nullptr;
    Mlp each;
    bool ends_with_shared = false;       // a shared expert is one more of those, if it is like them
    const float* router_norm = nullptr;  // these two are never null
    const float* norm = nullptr;
    const float* output_norm = nullptr;
    const float* dense_output_norm = nullptr;
    const float* scales = nullptr;
  };

  struct Input {
    Projection projection, gate, out;
    const float* out_norm = nullptr;
  };

  struct Layer {
    const float* mixer_norm = nullptr;
    const float* mixer_output_norm = nullptr;
    // Whichever of q, k, v and gate the mixer has, without repeats; or else latent and k_rope.
    Projection mixer_in;
    Attention attention;
    Latent latent;
    Recurrent recurrent;
    Projection mixer_out;
    const float* mixer_out_bias = nullptr;
    const float* feed_forward_norm = nullptr;
    const float* feed_forward_output_norm = nullptr;
    Mlp mlp;
    Experts experts;
    Input input;
    float scale = 1;

    // Those that all of a step's tokens meet, empty ones too.
    std::vector<const Projection*> projections() const;
    std::vector<const Projection*> on_host() const;
  };

  // A prediction head shares the embedding and the head of its `target`. `tables` is null, or has
  // Offloading::table_bytes. Throws Error.
  DeviceWeights(const Model& model, std::shared_ptr<const DeviceWeights> target,
                const Offloading& offloading, Pinned tables);

  // Why the model's weights cannot be held, or "".
  static std::string obstacle(const Model& model);
  // About what the matrices will take on the device.
  static std::size_t bytes_for(const Model& model);
  // Model::type(), but 16 bits wide if anything is packed.
  static DType type_for(const Model& model);

  bool any_packed = false;
  DType type;
  Model::Part part;
  Projection embedding;
  Projection input_table;
  const float* input_norm = nullptr;
  std::vector<Layer> layers;
  const float* final_norm = nullptr;
  Projection head;
  Projection join;
  std::array<const float*, 2> join_norms = {};  // of the embedding, and of the hidden state

  // The pairs of all RoPEs, one after the other: each a frequency and a scale.
  const float* turns = nullptr;
  std::vector<int> first_pair = {0};  // [ropes + 1]

  // With weights on the host. A streamed layer's parts lie at its start, and `spare` follows them.
  std::span<std::byte> pool;
  std::span<std::byte> spare;

 private:
  void make_pool(std::size_t bytes);

  Pinned tables_;
  std::shared_ptr<const DeviceWeights> target_;
  std::vector<DeviceArray<>> memory_;
};

}  // namespace pd::cuda

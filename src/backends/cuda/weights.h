#pragma once

#include <span>
#include <vector>

#include "backends/cuda/kernels/matrix.h"
#include "backends/cuda/resources.h"
#include "model/model.h"

namespace pd::cuda {

// Matrices with one input, as one. It has several parts only if they are stored differently.
struct Projection {
  int rows = 0;  // both are multiples of kPad
  int cols = 0;
  std::vector<DeviceMatrix> parts;
};

// A model's weights on the current device, fused. Quantised ones are packed, and the rest have
// `type`.
class DeviceWeights {
 public:
  struct Layer {
    const float* attention_norm = nullptr;
    Projection qkv;               // the three matrices, one below the other
    const float* bias = nullptr;  // these three are null if the model has none
    const float* q_norm = nullptr;
    const float* k_norm = nullptr;
    Projection out;
    const float* mlp_norm = nullptr;
    Projection gate_up;  // a row of gate, a row of up, and so on
    Projection down;
  };

  explicit DeviceWeights(const Model& model);  // Throws Error.

  // About what the matrices will take on the device.
  static std::size_t bytes_for(const Model& model);

  bool any_packed = false;
  DType type;  // Model::type(), but 16 bits wide if anything is packed
  Projection embedding;
  std::vector<Layer> layers;
  const float* final_norm = nullptr;
  Projection head;
  const float* frequencies = nullptr;

 private:
  std::vector<DeviceArray<>> memory_;
};

}  // namespace pd::cuda

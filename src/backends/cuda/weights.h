#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "backends/cuda/kernels/batch.h"
#include "backends/cuda/resources.h"
#include "model/model.h"

namespace pd::cuda {

// A model's weights on the current device: fused, padded to kPad, and all of Model::type().
class DeviceWeights {
 public:
  struct Layer {
    const float* attention_norm = nullptr;
    DeviceMatrix qkv;             // the three matrices, one below the other
    const float* bias = nullptr;  // these three are null if the model has none
    const float* q_norm = nullptr;
    const float* k_norm = nullptr;
    DeviceMatrix out;
    const float* mlp_norm = nullptr;
    DeviceMatrix gate_up;  // a row of gate, a row of up, and so on
    DeviceMatrix down;
  };

  explicit DeviceWeights(const Model& model);

  DeviceMatrix embedding;
  std::vector<Layer> layers;
  const float* final_norm = nullptr;
  DeviceMatrix head;
  const float* frequencies = nullptr;

 private:
  std::byte* allocate(std::size_t bytes);
  DeviceMatrix allocate_matrix(int rows, int cols);
  const float* upload(std::span<const float> values);
  DeviceMatrix stack(std::initializer_list<Matrix> parts);
  DeviceMatrix interleave(const Matrix& even, const Matrix& odd);

  DType type_;
  std::vector<DeviceArray<>> memory_;
  std::span<std::byte> unused_;  // the rest of the newest block
};

}  // namespace pd::cuda

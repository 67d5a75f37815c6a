#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "backends/cuda/on_gpu.h"
#include "backends/cuda/packing.h"
#include "backends/cuda/resources.h"
#include "support/quantised_models.h"

// For tests of single kernels: their inputs, and the host's side of the comparison.
namespace pd::cuda {

using CudaKernels = test::OnGpu;

template <class T>
DeviceArray<T> to_device(const std::vector<T>& values) {
  DeviceArray<T> copy = device_zeros<T>(values.size());
  check(cudaMemcpy(copy.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return copy;
}

template <class T>
std::vector<T> to_host(const std::unique_ptr<T, Destroy<release>>& values, std::size_t count) {
  std::vector<T> copy(count);
  check(cudaMemcpy(copy.data(), values.get(), count * sizeof(T), cudaMemcpyDeviceToHost));
  return copy;
}

inline std::vector<float> random_numbers(std::uint64_t seed, int count, float width) {
  std::vector<float> numbers(count);
  for (int i = 0; i < count; ++i) numbers[i] = (random_unit(seed, i) - 0.5F) * width;
  return numbers;
}

inline std::vector<std::uint16_t> narrowed(const std::vector<float>& numbers,
                                           DType type = DType::kF16) {
  std::vector<std::uint16_t> narrow(numbers.size());
  convert(numbers.data(), DType::kF32, narrow.data(), type, narrow.size());
  return narrow;
}

inline std::vector<float> widened(const std::vector<std::uint16_t>& narrow,
                                  DType type = DType::kF16) {
  std::vector<float> numbers(narrow.size());
  convert(narrow.data(), type, numbers.data(), DType::kF32, narrow.size());
  return numbers;
}

// This card and the oldest that we serve, both with so many SMs.
inline std::vector<Gpu> both_gpus(int multiprocessors) {
  Gpu gpu = current_gpu();
  gpu.multiprocessors = multiprocessors;
  return {gpu, gpu.as_baseline()};
}

inline double relative_error(const std::vector<float>& found, const std::vector<float>& truth) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < truth.size(); ++i) {
    error += std::pow(found[i] - truth[i], 2);
    size += std::pow(truth[i], 2);
  }
  return std::sqrt(error / size);
}

// [tokens][rows], from [rows][cols] and [tokens][cols].
inline std::vector<float> product(const std::vector<float>& weights, const std::vector<float>& x,
                                  int cols) {
  std::vector<float> out;
  for (const float* token = x.data(); token != x.data() + x.size(); token += cols) {
    for (const float* row = weights.data(); row != weights.data() + weights.size(); row += cols)
      out.push_back(static_cast<float>(std::inner_product(row, row + cols, token, 0.0)));
  }
  return out;
}

// Random codes on the device, and the weights that they stand for on the host.
struct Packed {
  Packed(const Scheme& scheme, int rows, int cols)
      : matrix{nullptr, DType::kF16, rows, cols, true, scheme},
        weights(static_cast<std::size_t>(rows) * cols) {
    const auto source = test::random_quantised(scheme, rows, cols, 0.05F, 1);
    const auto decode = [&](int row, CodedRow& out) {
      if (row >= rows) return false;
      source->decode(row, out);
      out.expand(&weights[static_cast<std::size_t>(row) * cols]);
      return true;
    };
    std::vector<std::byte> bytes(matrix.bytes());
    ThreadPool pool(2);
    pack(matrix, {0, matrix.strips()}, decode, pool, bytes.data());
    memory = to_device(bytes);
    matrix.data = memory.get();
  }

  DeviceMatrix matrix;
  std::vector<float> weights;
  DeviceArray<> memory;
};

}  // namespace pd::cuda

// Norms, RoPE and activations.

#include <algorithm>
#include <functional>

#include "backends/cpu/kernel_checks.h"

namespace pd::cpu {
namespace {

TEST_P(CpuKernels, RmsNormTakesAnySize) {
  for (const int size : {1, 3, 4, 17, 83, 576}) {
    std::vector<float> x = random_numbers(7, size + 1);
    const std::vector<float> weight = random_numbers(8, size);
    std::vector<double> expected(x.begin(), x.end());
    double squares = 0;
    for (int i = 0; i < size; ++i) squares += x[i] * x[i];
    for (int i = 0; i < size; ++i) expected[i] *= weight[i] / std::sqrt(squares / size + 0.01);
    GetParam().rms_norm(x.data(), weight.data(), size, 0.01F, x.data());
    EXPECT_TRUE(close(x, expected)) << size;
  }
}

TEST_P(CpuKernels, RotateTurnsHalfSplitPairs) {
  for (const int half : {1, 5, 16, 40, 67}) {
    std::vector<float> head = random_numbers(9, 2 * half + 1);
    const std::vector<float> angles = random_numbers(10, 2 * half);
    std::vector<double> expected(head.begin(), head.end());
    for (int i = 0; i < half; ++i) {
      expected[i] = head[i] * angles[i] - head[half + i] * angles[half + i];
      expected[half + i] = head[half + i] * angles[i] + head[i] * angles[half + i];
    }
    GetParam().rotate(head.data(), angles.data(), 2 * half);
    EXPECT_TRUE(close(head, expected)) << half;
  }
}

// Holds kernel(x, y, size), which writes to x, to formula(x, y), for small and large numbers.
void check_each_number(const std::function<void(float*, const float*, int)>& kernel,
                       const std::function<double(double, double)>& formula) {
  for (const int size : {1, 3, 4, 17, 133}) {
    for (const auto& [x_scale, y_scale] : {std::pair(4.0F, 1.0F), {150.0F, 1.0F}, {4.0F, 12.0F}}) {
      std::vector<float> x = random_numbers(11, size + 1);
      std::vector<float> y = random_numbers(12, size);
      for (float& value : x) value *= x_scale;
      for (float& value : y) value *= y_scale;
      std::vector<double> expected(x.begin(), x.end());
      for (int i = 0; i < size; ++i) expected[i] = formula(x[i], y[i]);
      kernel(x.data(), y.data(), size);
      EXPECT_TRUE(close(x, expected)) << size << " numbers up to " << x_scale << ", " << y_scale;
    }
  }
  for (auto [x, y] : {std::pair(NAN, 1.0F), {1.0F, NAN}}) {
    const bool expected = std::isnan(formula(x, y));
    kernel(&x, &y, 1);
    EXPECT_EQ(std::isnan(x), expected);
  }
}

TEST_P(CpuKernels, ActivationsSurviveLargeGatesAndKeepANaN) {
  const auto kernel = [](Activation kind) { return std::bind_front(GetParam().activate, kind); };
  check_each_number(kernel(Activation::kSilu),
                    [](double g, double u) { return u * g * sigmoid(g); });
  check_each_number(kernel(Activation::kGelu), [](double g, double u) {
    return u * g * (1 + std::tanh(std::sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))) / 2;
  });
  check_each_number(kernel(Activation::kClampedSilu), [](double g, double u) {
    return (std::clamp(u, -7.0, 7.0) + 1) * std::min(g, 7.0) * sigmoid(1.702 * std::min(g, 7.0));
  });
  check_each_number(kernel(Activation::kSquaredRelu),
                    [](double, double u) { return u < 0 ? 0 : u * u; });
}

TEST_P(CpuKernels, GatesCapsAndSumsTakeAnySize) {
  check_each_number(GetParam().gate_by_sigmoid, [](double x, double y) { return x * sigmoid(y); });
  check_each_number([](float* x, const float*, int size) { GetParam().soft_cap(x, 30, size); },
                    [](double x, double) { return 30 * std::tanh(x / 30); });
  check_each_number(
      [](float* x, const float* y, int size) { GetParam().add_scaled(x, y, 3, size); },
      [](double x, double y) { return x + 3 * y; });
}

}  // namespace
}  // namespace pd::cpu

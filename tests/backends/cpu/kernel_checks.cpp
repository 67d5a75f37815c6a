#include "backends/cpu/kernel_checks.h"

#include "base/random.h"

namespace pd::cpu {

std::vector<float> random_numbers(std::uint64_t seed, std::size_t count, DType type) {
  std::vector<float> numbers(count);
  for (std::size_t i = 0; i < count; ++i) numbers[i] = 2 * random_unit(seed, i) - 1;
  std::vector<std::byte> stored(count * size_of(type));
  convert(numbers.data(), DType::kF32, stored.data(), type, count);
  convert(stored.data(), type, numbers.data(), DType::kF32, count);
  return numbers;
}

testing::AssertionResult close(const std::vector<float>& actual,
                               const std::vector<double>& expected) {
  // Far above fp32's rounding of a sum whose terms are of size 1, far below one term of it.
  constexpr double kTolerance = 2e-4;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= kTolerance)) {
      return testing::AssertionFailure() << i << ": " << actual[i] << " is not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels, testing::ValuesIn(supported_kernels()),
                         testing::PrintToStringParamName());

}  // namespace pd::cpu

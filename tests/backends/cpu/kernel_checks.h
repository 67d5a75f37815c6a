#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <ostream>
#include <vector>

#include "backends/cpu/kernels.h"

// Each kernel of each instruction set is held to a plain loop in double precision, at sizes on
// either side of every vector, tile and page. A token must also get the same bits alone as among
// others.

namespace pd::cpu {

class CpuKernels : public testing::TestWithParam<Kernels> {};

inline void PrintTo(const Kernels& kernels, std::ostream* out) { *out << kernels.name; }

// Between -1 and 1, and exact in `type`.
std::vector<float> random_numbers(std::uint64_t seed, std::size_t count, DType type = DType::kF32);

testing::AssertionResult close(const std::vector<float>& actual,
                               const std::vector<double>& expected);

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace pd::cpu

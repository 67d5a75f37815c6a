#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "model/model.h"

namespace pd::test {

// Each kind of scheme, and each block size and scale type at least once.
std::vector<Scheme> sample_schemes();
std::string describe(const Scheme& scheme);

// Seeded codes and factors of both signs, for weights of about the given deviation.
std::unique_ptr<Quantised> random_quantised(const Scheme& scheme, int rows, int cols,
                                            float deviation, std::uint64_t seed);

// A folder of tests/quantised, whose matrices take the schemes in turn. One that is no whole number
// of blocks wide stays as it is.
std::shared_ptr<Model> quantised_model(const std::string& name, const std::vector<Scheme>& schemes);

}  // namespace pd::test

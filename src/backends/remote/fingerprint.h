#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/matrix.h"

namespace pd::remote {

// Hashes of all of a tensor's values, in the model's order of rows, whatever the file's is.
struct Fingerprint {
  std::uint64_t stored = 0;

  // Only for plain numbers. `common` is of what f16 and bf16 can both hold: the values rounded to
  // bf16, with those up to 2^-14 as zero. The next two are only for f32, rounded to each type.
  std::uint64_t common = 0;
  std::uint64_t as_bf16 = 0;
  std::uint64_t as_f16 = 0;
  DType needs = DType::kBF16;  // the type with the fewest digits that has enough for every value

  // Takes in a later part of the same tensor, such as another expert.
  void add(const Fingerprint& part, std::size_t index);
};

// Reads each tensor once, and gives its file's pages back as it goes.
std::vector<Fingerprint> fingerprints(std::span<const Matrix> tensors, int threads);

}  // namespace pd::remote

#include "model/quantiser.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace pd {
namespace {

constexpr int kBlock = 32;
using Block = std::array<float, kBlock>;

// The loops below have fixed lengths and no branches, so that the compiler uses vectors.

Block round_to_steps(const Block& weights, float steps_per_unit, float zero) {
  constexpr float kRound = 0x1.8p23F;  // adding it drops the fraction
  Block steps;
  for (int i = 0; i < kBlock; ++i) {
    const float nearest = weights[i] * steps_per_unit + kRound - kRound;
    steps[i] = std::min(zero - 1, std::max(-zero, nearest));
  }
  return steps;
}

float dot(const Block& a, const Block& b) {
  std::array<float, 8> sums;
  for (int i = 0; i < 8; ++i) {
    sums[i] = a[i] * b[i] + a[i + 8] * b[i + 8] + a[i + 16] * b[i + 16] + a[i + 24] * b[i + 24];
  }
  return (sums[0] + sums[4]) + (sums[1] + sums[5]) + (sums[2] + sums[6]) + (sums[3] + sums[7]);
}

// The weight of the largest magnitude, or a NaN if there is one.
float extreme(const Block& weights) {
  std::uint32_t largest = 0;
  for (const float weight : weights) {
    largest = std::max(largest, std::rotl(std::bit_cast<std::uint32_t>(weight), 1));
  }
  return std::bit_cast<float>(std::rotr(largest, 1));
}

// The extreme weight goes to the lowest code, which has no twin of the other sign. With few codes,
// a slightly wider or narrower grid often fits the rest better, so several are tried. Errors count
// by the weight's size, since large weights matter most to the model.
float choose_scale(const Block& weights, int bits) {
  const auto zero = static_cast<float>(1 << (bits - 1));
  const float peak = extreme(weights);
  float scale = -peak / zero;
  if (bits == 8 || peak == 0) return scale;

  const float floor = dot(weights, weights) / kBlock;
  Block importance;
  for (int i = 0; i < kBlock; ++i) importance[i] = weights[i] * weights[i] + floor;
  float best = 0;
  for (const float stretch : {0.0F, -0.3F, 0.3F, -0.6F, 0.6F, -0.9F, 0.9F}) {
    const Block steps = round_to_steps(weights, -(zero + stretch) / peak, zero);
    Block weighted;
    for (int i = 0; i < kBlock; ++i) weighted[i] = steps[i] * importance[i];
    const float overlap = dot(weighted, weights);
    const float fitted = overlap / dot(weighted, steps);  // by least squares
    if (fitted * overlap > best) {
      best = fitted * overlap;
      scale = fitted;
    }
  }
  return scale;
}

class Quantiser : public Quantised {
 public:
  Quantiser(const Matrix& source, int bits)
      : Quantised(symmetric_scheme(bits), fmt::format("q{}", bits)), source_(source) {}

  void decode(int row, CodedRow& out) const override {
    std::vector<Block> blocks(source_.cols / kBlock);
    source_.read_row(row, blocks.data(), DType::kF32);
    std::vector<float> scales(blocks.size());
    std::ranges::transform(blocks, scales.begin(),
                           [&](const Block& block) { return choose_scale(block, scheme().bits); });
    // Codes are chosen for the scales as they are stored.
    convert(scales.data(), DType::kF32, out.scales.data(), DType::kF16, scales.size());
    convert(out.scales.data(), DType::kF16, scales.data(), DType::kF32, scales.size());

    const auto zero = static_cast<float>(scheme().zero());
    for (std::size_t b = 0; b < blocks.size(); ++b) {
      const Block steps = round_to_steps(blocks[b], scales[b] == 0 ? 0 : 1 / scales[b], zero);
      std::uint8_t* codes = &out.codes[b * kBlock];
      for (int i = 0; i < kBlock; ++i) codes[i] = static_cast<std::uint8_t>(steps[i] + zero);
    }
  }

  void release(Range rows) const override { source_.release(rows); }

 private:
  Matrix source_;
};

}  // namespace

std::unique_ptr<Quantised> make_quantiser(const Matrix& source, int bits) {
  return std::make_unique<Quantiser>(source, bits);
}

}  // namespace pd

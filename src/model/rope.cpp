#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pd {
namespace {

float blend(double frequency, double factor, double stretched_share) {
  return static_cast<float>(
      std::lerp(frequency, frequency / factor, std::clamp(stretched_share, 0.0, 1.0)));
}

}  // namespace

Rope Rope::plain(int dim, double theta) {
  Rope rope;
  for (int i = 0; i < dim; i += 2) {
    rope.frequencies.push_back(static_cast<float>(std::pow(theta, -1.0 * i / dim)));
  }
  return rope;
}

void Rope::stretch_linearly(double factor) {
  for (float& frequency : frequencies) frequency = blend(frequency, factor, 1);
}

void Rope::stretch_llama3(double factor, double original_context, double low_turns,
                          double high_turns) {
  for (float& frequency : frequencies) {
    const double turns = original_context * frequency / (2 * std::numbers::pi);
    const double share = turns >= high_turns ? 0 : (high_turns - turns) / (high_turns - low_turns);
    frequency = blend(frequency, factor, turns < low_turns ? 1 : share);
  }
}

void Rope::stretch_yarn(double factor, double fast, double slow) {
  const double width = slow == fast ? 0.001 : slow - fast;
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = blend(frequencies[i], factor, (static_cast<double>(i) - fast) / width);
  }
}

void Rope::angles(int position, std::span<float> out) const {
  const std::size_t half = frequencies.size();
  for (std::size_t i = 0; i < half; ++i) {
    const float angle = static_cast<float>(position) * frequencies[i];  // fp32, as in training
    out[i] = std::cos(angle) * scale;
    out[half + i] = std::sin(angle) * scale;
  }
}

}  // namespace pd

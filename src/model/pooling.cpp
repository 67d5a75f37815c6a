#include "model/pooling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace pd {
namespace {

// What is kept of one number once the position numbered `count`, from 1, has given `value`.
double pooled(Pooling::Mode mode, double kept, double value, double count) {
  using enum Pooling::Mode;
  if (count == 1) return value;
  switch (mode) {
    case kFirst:
      return kept;
    case kMax:
      return std::max(kept, value);
    case kMean:
      return kept + (value - kept) / count;
    case kMeanOverRoot:
      return (kept * std::sqrt(count - 1) + value) / std::sqrt(count);
    case kWeightedMean:  // a position weighs as much as its number
      return kept + (value - kept) * 2 / (count + 1);
    case kLast:
      break;
  }
  return value;
}

}  // namespace

Pooler::Pooler(const Pooling& pooling, int hidden)
    : modes_(pooling.modes), normalised_(pooling.normalised), kept_(modes_.size() * hidden) {}

void Pooler::add(std::span<const float> state) {
  ++count_;
  auto kept = kept_.begin();
  for (const Pooling::Mode mode : modes_) {
    for (const float value : state) {
      *kept = pooled(mode, *kept, value, count_);
      ++kept;
    }
  }
}

std::vector<float> Pooler::result(int dimensions) const {
  const auto kept = std::span(kept_).first(dimensions);
  const double length = std::sqrt(std::inner_product(kept.begin(), kept.end(), kept.begin(), 0.0));
  const double scale = normalised_ && length > 0 ? 1 / length : 1;
  std::vector<float> result(dimensions);
  for (int i = 0; i < dimensions; ++i) result[i] = static_cast<float>(kept[i] * scale);
  return result;
}

}  // namespace pd

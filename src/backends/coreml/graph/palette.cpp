#include "backends/coreml/graph/palette.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace pd::coreml {
namespace {

constexpr int kBins = 1 << 14;
constexpr int kRounds = 40;

float rounded(double value) { return from_half(to_half(static_cast<float>(value))); }

template <class Numbers>
double mean_of(const Numbers& numbers) {
  return std::reduce(numbers.begin(), numbers.end(), 0.0) / static_cast<double>(numbers.size());
}

// Each size over their mean. A scale far below 1 could take a product out of f16's range.
std::vector<float> scales_from(const std::vector<double>& sizes) {
  const double mean = mean_of(sizes);
  std::vector<float> scales;
  scales.reserve(sizes.size());
  for (const double size : sizes)
    scales.push_back(rounded(mean > 0 ? std::clamp(size / mean, 0.25, 1024.0) : 1));
  return scales;
}

struct Bin {
  double count = 0;
  double sum = 0;
};

// For each bin, the nearest of the levels, which are in order.
std::vector<int> nearest_levels(const std::vector<Bin>& bins, const std::vector<float>& levels) {
  std::vector<int> nearest(bins.size());
  int level = 0;
  for (std::size_t i = 0; i < bins.size(); ++i) {
    while (bins[i].count > 0 && level + 1 < std::ssize(levels) &&
           2 * bins[i].sum / bins[i].count > levels[level] + levels[level + 1]) {
      ++level;
    }
    nearest[i] = level;
  }
  return nearest;
}

}  // namespace

const Palette& Palette::fit() {
  if (levels_.empty()) {
    fit_scales();
    fit_levels();
  }
  return *this;
}

void Palette::fit_scales() {
  std::vector<double> columns(weight_.cols.size());
  for (int row = 0; row < weight_.rows.size(); ++row) {
    const std::vector<float> values = weight_.read_row(row);
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    for (std::size_t i = 0; squares > 0 && i < values.size(); ++i)
      columns[i] += values[i] * values[i] / squares;
  }
  for (double& size : columns) size = std::sqrt(size);
  column_scales_ = scales_from(columns);

  row_scales_.assign(weight_.rows.size(), 1);
  std::vector<double> peaks(row_scales_.size());
  for (int row = 0; row < weight_.rows.size(); ++row) {
    for (const float value : scaled_row(row))
      peaks[row] = std::max<double>(peaks[row], std::abs(value));
  }
  row_scales_ = scales_from(peaks);
  peak_ = std::max(static_cast<float>(mean_of(peaks)), 1e-12F);
}

std::vector<float> Palette::scaled_row(int row) const {
  std::vector<float> values = weight_.read_row(row);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] /= row_scales_[row] * column_scales_[i];
  return values;
}

// Bins are narrow around 0, and reach any size.
int Palette::bin_of(float value) const {
  const float place = value / (std::abs(value) + peak_);
  return std::min(static_cast<int>((place + 1) * kBins / 2), kBins - 1);
}

// Lloyd's method, on a histogram. It starts with levels as dense as the cube root of the numbers.
void Palette::fit_levels() {
  std::vector<Bin> bins(kBins);
  for (int row = 0; row < weight_.rows.size(); ++row) {
    for (const float value : scaled_row(row)) {
      Bin& bin = bins[bin_of(value)];
      bin = {bin.count + 1, bin.sum + value};
    }
  }
  std::erase_if(bins, [](const Bin& bin) { return bin.count == 0; });
  const auto mean = [&](std::size_t i) { return bins[i].sum / bins[i].count; };
  std::vector<double> shares(bins.size());
  for (std::size_t i = 0; i < bins.size(); ++i) {
    const double width = mean(std::min(i + 1, bins.size() - 1)) - mean(i - (i > 0));
    shares[i] = (i > 0 ? shares[i - 1] : 0) + std::cbrt(bins[i].count * width * width);
  }
  std::vector<float> levels(std::size_t{1} << bits_);
  for (int level = 0; level < std::ssize(levels); ++level) {
    const double share = shares.back() * (level + 0.5) / (1 << bits_);
    levels[level] = rounded(mean(std::ranges::lower_bound(shares, share) - shares.begin()));
  }
  levels.front() = std::min(levels.front(), rounded(-peak_));
  levels.back() = std::max(levels.back(), rounded(peak_));

  for (int round = 0; round < kRounds; ++round) {
    const std::vector<int> nearest = nearest_levels(bins, levels);
    std::vector<Bin> members(levels.size());
    for (std::size_t i = 0; i < bins.size(); ++i) {
      Bin& of_level = members[nearest[i]];
      of_level = {of_level.count + bins[i].count, of_level.sum + bins[i].sum};
    }
    for (std::size_t i = 1; i + 1 < levels.size(); ++i) {
      if (members[i].count > 0) levels[i] = rounded(members[i].sum / members[i].count);
    }
    std::ranges::sort(levels);
  }
  levels_ = std::move(levels);
}

void Palette::write_indices(std::byte* data) {
  fit();
  std::vector<float> edges;
  for (std::size_t i = 1; i < levels_.size(); ++i)
    edges.push_back((levels_[i - 1] + levels_[i]) / 2);
  // Where the search starts for a number of each bin.
  std::vector<int> first(kBins);
  for (const float edge : edges) {
    if (bin_of(edge) + 1 < kBins) ++first[bin_of(edge) + 1];
  }
  std::partial_sum(first.begin(), first.end(), first.begin());

  std::size_t bit = 0;
  for (int row = 0; row < weight_.rows.size(); ++row) {
    for (const float value : scaled_row(row)) {
      int index = first[bin_of(value)];
      while (index < std::ssize(edges) && value > edges[index]) ++index;
      std::byte& packed = data[bit / 8];
      packed = (bit % 8 > 0 ? packed : std::byte()) | static_cast<std::byte>(index << bit % 8);
      bit += bits_;
    }
  }
}

}  // namespace pd::coreml

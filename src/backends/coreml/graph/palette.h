#pragma once

#include <vector>

#include "backends/coreml/graph/weight.h"

namespace pd::coreml {

// A weight as row_scale * level * column_scale, where all numbers share 2^bits levels. The scales
// give columns a like spread, and put each row's largest number on the first or last level. With
// those numbers clipped, as a plain fit leaves them, SmolLM2 at 4 bits writes nonsense.
class Palette {
 public:
  // Reads nothing until a function below is called. Those throw as Weight's do.
  Palette(Weight weight, int bits) : weight_(std::move(weight)), bits_(bits) {}

  void write_row_scales(std::byte* data) { write_halves(fit().row_scales_, weight_.name, data); }
  void write_column_scales(std::byte* data) {
    write_halves(fit().column_scales_, weight_.name, data);
  }
  void write_levels(std::byte* data) { write_halves(fit().levels_, weight_.name, data); }
  void write_indices(std::byte* data);

 private:
  const Palette& fit();
  void fit_scales();
  void fit_levels();
  std::vector<float> scaled_row(int row) const;
  int bin_of(float value) const;

  Weight weight_;
  int bits_;
  std::vector<float> row_scales_, column_scales_, levels_;  // each is exact in f16
  float peak_ = 0;  // the size of a scaled row's largest number
};

}  // namespace pd::coreml

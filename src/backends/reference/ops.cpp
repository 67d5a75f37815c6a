#include "backends/reference/ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace pd::reference {

// Sixteen running sums round less than one, and let the compiler overlap them.
float dot(const float* a, const float* b, int size) {
  std::array<float, 16> sums{};
  int i = 0;
  for (; i + 16 <= size; i += 16) {
    for (int j = 0; j < 16; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < size; ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

Vector join(const Vector& a, const Vector& b, std::size_t rows) {
  Vector both;
  for (std::size_t row = 0; row < rows; ++row) {
    for (const Vector* part : {&a, &b}) {
      const std::size_t width = part->size() / rows;
      both.insert(both.end(), part->data() + row * width, part->data() + (row + 1) * width);
    }
  }
  return both;
}

Vector columns(const Vector& x, int width, int first, int count) {
  Vector part;
  for (const float* row = x.data(); row < x.data() + x.size(); row += width) {
    part.insert(part.end(), row + first, row + first + count);
  }
  return part;
}

Vector linear(const Matrix& weight, const Vector& x, const Vector& bias) {
  const std::size_t tokens = x.size() / weight.cols;
  Vector y(tokens * weight.rows);
  Vector row(weight.cols);
  for (int i = 0; i < weight.rows; ++i) {
    weight.read_row(i, row.data());
    for (std::size_t t = 0; t < tokens; ++t) {
      y[t * weight.rows + i] =
          dot(row.data(), &x[t * weight.cols], weight.cols) + (bias.empty() ? 0 : bias[i]);
    }
  }
  return y;
}

Vector rms(Vector x, int size, float eps) {
  for (float* run = x.data(); run < x.data() + x.size(); run += size) {
    const float factor = 1 / std::sqrt(dot(run, run, size) / size + eps);
    for (int i = 0; i < size; ++i) run[i] *= factor;
  }
  return x;
}

Vector rms_norm(Vector x, const Vector& weight, float eps) {
  x = rms(std::move(x), static_cast<int>(weight.size()), eps);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] *= weight[i % weight.size()];
  return x;
}

void softmax(Vector& x) {
  const float largest = std::ranges::max(x);
  float sum = 0;
  for (float& value : x) sum += value = std::exp(value - largest);
  for (float& value : x) value /= sum;
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Vector silu(Vector x) {
  for (float& value : x) value *= sigmoid(value);
  return x;
}

void multiply(Vector& x, const Vector& y) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] *= y[i];
}

void add(Vector& x, const Vector& y) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] += y[i];
}

void scale(Vector& x, float factor) {
  for (float& value : x) value *= factor;
}

}  // namespace pd::reference

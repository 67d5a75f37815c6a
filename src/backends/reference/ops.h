#pragma once

#include <vector>

#include "model/matrix.h"

namespace pd::reference {

// Holds one row for each token.
using Vector = std::vector<float>;

float dot(const float* a, const float* b, int size);

// The rows of `a` and `b` side by side, and the opposite: some columns of rows of `width`.
Vector join(const Vector& a, const Vector& b, std::size_t rows);
Vector columns(const Vector& x, int width, int first, int count);

// weight * x + bias
Vector linear(const Matrix& weight, const Vector& x, const Vector& bias = {});

// Scales each run of `size` numbers to a root mean square of 1.
Vector rms(Vector x, int size, float eps);
// The same for runs of weight.size(), which are then multiplied by `weight`.
Vector rms_norm(Vector x, const Vector& weight, float eps);

void softmax(Vector& x);
float sigmoid(float x);
Vector silu(Vector x);
void add(Vector& x, const Vector& y);
void multiply(Vector& x, const Vector& y);
void scale(Vector& x, float factor);

}  // namespace pd::reference

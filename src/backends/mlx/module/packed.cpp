#include "backends/mlx/module/packed.h"

#include <algorithm>
#include <array>
#include <optional>

#include "backends/mlx/module/stacking.h"
#include "model/bit_stream.h"

namespace pd::mlx {
namespace {

constexpr Scheme kInDigits = grouped_scheme(6);
constexpr float kDigitBase = 8;

mx::array digit_values() { return mx::array({1.0F, kDigitBase}); }

// An f32 array in `type`, unless that would round any of its numbers.
std::optional<mx::array> exactly_as(const mx::array& wide, DType type) {
  mx::array narrow = allocate(wide.shape(), type);
  std::array<float, 256> back;
  for (std::size_t at = 0; at < wide.size(); at += back.size()) {
    const std::size_t count = std::min(back.size(), wide.size() - at);
    const float* from = wide.data<float>() + at;
    std::byte* to = narrow.data<std::byte>() + at * size_of(type);
    convert(from, DType::kF32, to, type, count);
    convert(to, type, back.data(), DType::kF32, count);
    if (!std::equal(from, from + count, back.begin())) return std::nullopt;
  }
  return narrow;
}

const Scheme& scheme_of(std::span<const Matrix> matrices) {
  return matrices.front().quantised->scheme();
}

}  // namespace

Packed::Format Packed::format_of(const Scheme& scheme) {
  if (scheme == kInDigits) return {scheme.bits / 2, scheme.group * 2, true};
  return {scheme.bits, scheme.group};
}

Packed::Packed(std::span<const Matrix> matrices, DType wanted, ThreadPool& pool)
    : format_(format_of(scheme_of(matrices))),
      codes_(allocate({total_rows(matrices), matrices[0].cols / 32 * scheme_of(matrices).bits},
                      mx::uint32)),
      scales_(
          allocate({codes_.shape(0), matrices[0].cols / scheme_of(matrices).group}, DType::kF32)),
      biases_(format_.in_digits ? scales_ : allocate(scales_.shape(), DType::kF32)) {
  int first_row = 0;
  for (const Matrix& matrix : matrices) {
    copy_in_runs(matrix, pool, [&](Range rows) { copy_rows(matrix, rows, first_row); });
    first_row += matrix.rows;
  }
  if (wanted == DType::kF32 || format_.in_digits) return;
  const std::optional<mx::array> scales = exactly_as(scales_, wanted);
  const std::optional<mx::array> biases = scales ? exactly_as(biases_, wanted) : std::nullopt;
  if (!scales || !biases) return;
  scales_ = *scales;
  biases_ = *biases;
}

void Packed::copy_rows(const Matrix& matrix, Range rows, int first_row) {
  const Scheme& scheme = matrix.quantised->scheme();
  const auto zero = static_cast<float>(scheme.zero());
  const std::size_t groups = scales_.shape(1);
  CodedRow coded(scheme, matrix.cols);
  std::vector<float> offsets(groups);
  for (int row = rows.begin; row < rows.end; ++row) {
    const std::size_t to = first_row + row;
    matrix.quantised->decode(row, coded);
    pack_codes(coded.codes, scheme.bits, codes_.data<std::byte>() + to * codes_.shape(1) * 4);
    float* steps = scales_.data<float>() + to * groups;
    coded.factors(steps, offsets.data());
    if (format_.in_digits) continue;
    // Exact: `zero` is a power of two where there is no offset, and 0 where there is one.
    float* biases = biases_.data<float>() + to * groups;
    for (std::size_t i = 0; i < groups; ++i) biases[i] = offsets[i] - zero * steps[i];
  }
}

std::size_t Packed::most_bytes(const Matrix& matrix) {
  const Scheme& scheme = matrix.quantised->scheme();
  const std::size_t weights = static_cast<std::size_t>(matrix.rows) * matrix.cols;
  const std::size_t factors = weights / scheme.group * (format_of(scheme).in_digits ? 1 : 2);
  return weights / 8 * scheme.bits + factors * sizeof(float);
}

mx::array Packed::multiply(const mx::array& x) const {
  const auto product = [&](const mx::array& input) {
    // Metal's kernels sum in f32. The CPU's would sum in 16 bits, unless they are given f32.
    const bool on_cpu = mx::default_device() == mx::Device::cpu;
    return mx::astype(
        mx::quantized_matmul(mx::astype(input, on_cpu ? mx::float32 : type()), codes_, scales_,
                             biases_, /*transpose=*/true, format_.group, format_.bits),
        type());
  };
  if (!format_.in_digits) return product(x);

  // No bias of the digits is exactly the codes' zero. So the scales stand in, which adds 1 to both
  // digits, and a small plain product takes that and the zero off again.
  const int count = x.shape(0);
  const mx::array twice = mx::reshape(mx::expand_dims(x, 2) * digit_values(), {count, -1});
  const mx::array sums = mx::sum(mx::reshape(x, {count, -1, kInDigits.group}), 2);
  return mx::addmm(product(twice), sums, mx::transpose(scales_),
                   /*alpha=*/-(1 + kDigitBase + kInDigits.zero()));
}

mx::array Packed::rows(const mx::array& indices) const {
  const auto wide = [&](const mx::array& factors) {
    return mx::astype(mx::take(factors, indices, 0), mx::float32);
  };
  const mx::array scales = wide(scales_);
  const mx::array biases = format_.in_digits ? mx::zeros_like(scales) : wide(biases_);
  mx::array values =
      mx::dequantize(mx::take(codes_, indices, 0), scales, biases, format_.group, format_.bits);
  if (!format_.in_digits) return values;

  const int count = scales.shape(0);
  const mx::array digits = mx::reshape(values, {count, -1, kInDigits.group, 2});
  const mx::array zeros = mx::expand_dims(scales, 2) * static_cast<float>(kInDigits.zero());
  return mx::reshape(mx::sum(digits * digit_values(), 3) - zeros, {count, -1});
}

}  // namespace pd::mlx

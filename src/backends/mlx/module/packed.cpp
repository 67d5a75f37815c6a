#include "backends/mlx/module/packed.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <optional>

#include "backends/mlx/module/stacking.h"
#include "model/bit_stream.h"

namespace pd::mlx {
namespace {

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
  Format format = {scheme.bits, scheme.group, scheme.group < 32, scheme.affine, -scheme.zero()};
  if (!scheme.whole()) {
    const auto values = std::span(scheme.book.values).first(std::size_t{1} << scheme.bits);
    format.lowest = +std::ranges::min(values);
    int pitch = 0;
    for (const std::int8_t value : values) pitch = std::gcd(pitch, value - format.lowest);
    format.pitch = std::max(pitch, 1);
    const unsigned highest = (std::ranges::max(values) - format.lowest) / format.pitch;
    format.bits = std::max<int>(std::bit_width(highest), 2);
  }
  if (format.in_digits) format.bits = std::max(round_up(format.bits, 2), 4);
  if (format.bits == 7) format.bits = 8;
  format.one_digit = format.in_digits && scheme.affine && scheme.bits <= format.mlx_bits();
  return format;
}

Packed::Packed(std::span<const Matrix> matrices, DType wanted, ThreadPool& pool)
    : format_(format_of(scheme_of(matrices))),
      codes_(allocate({total_rows(matrices), matrices[0].cols / 32 * format_.bits}, mx::uint32)),
      scales_(allocate({codes_.shape(0), matrices[0].cols / format_.group}, DType::kF32)),
      biases_(format_.has_biases() ? allocate(scales_.shape(), DType::kF32) : scales_) {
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
  const std::size_t groups = scales_.shape(1);
  std::array<std::uint8_t, 16> recoded;
  std::ranges::transform(scheme.book.values, recoded.begin(), [&](std::int8_t value) {
    return static_cast<std::uint8_t>((value - format_.lowest) / format_.pitch);
  });
  // With digits, the zero is taken off apart from the biases.
  const auto lowest = static_cast<float>(format_.in_digits ? 0 : format_.lowest);
  CodedRow coded(scheme, matrix.cols);
  std::vector<float> offsets(groups);
  for (int row = rows.begin; row < rows.end; ++row) {
    const std::size_t to = first_row + row;
    matrix.quantised->decode(row, coded);
    if (!scheme.whole()) {
      for (std::uint8_t& code : coded.codes) code = recoded[code];
    }
    pack_codes(coded.codes, format_.bits, codes_.data<std::byte>() + to * codes_.shape(1) * 4);
    float* steps = scales_.data<float>() + to * groups;
    coded.factors(steps, offsets.data());
    // Exact: a weight can be `lowest` steps, and that is 0 where there is an offset.
    float* biases = biases_.data<float>() + to * groups;
    for (std::size_t i = 0; i < groups; ++i) {
      if (format_.has_biases()) biases[i] = offsets[i] + lowest * steps[i];
      steps[i] *= static_cast<float>(format_.pitch);
    }
  }
}

std::size_t Packed::most_bytes(const Matrix& matrix) {
  const Format format = format_of(matrix.quantised->scheme());
  const std::size_t weights = static_cast<std::size_t>(matrix.rows) * matrix.cols;
  const std::size_t factors = weights / format.group * (format.has_biases() ? 2 : 1);
  return weights / 8 * format.bits + factors * sizeof(float);
}

mx::array Packed::multiply(const mx::array& x, const Picks* picks) const {
  const auto product = [&](const mx::array& input, const mx::array& biases) {
    return quantised_product(
        input, {codes_, scales_, biases, format_.mlx_group(), format_.mlx_bits()}, type(), picks);
  };
  if (!format_.in_digits) return product(x, biases_);

  const int count = x.shape(0);
  const mx::array places({1.0F, format_.one_digit ? 0.0F : format_.base()});
  const mx::array twice = mx::reshape(mx::expand_dims(x, 2) * places, {count, -1});
  if (format_.one_digit) return product(twice, biases_);

  // No bias of the digits is exactly the codes' zero. So the scales stand in, which adds 1 to both
  // digits, and a small plain product takes that and the zero off again.
  const mx::array sums = mx::sum(mx::reshape(x, {count, -1, format_.group}), 2);
  const auto plus = [&](const mx::array& base, float times, const mx::array& factors) {
    return picks ? base + times * plain_product(sums, factors, picks)
                 : mx::addmm(base, sums, mx::transpose(factors), times);
  };
  const mx::array centred =
      plus(product(twice, scales_), -(1 + format_.base() + format_.zero()), scales_);
  return format_.affine ? plus(centred, 1, biases_) : centred;
}

mx::array Packed::rows(const mx::array& indices) const {
  const auto wide = [&](const mx::array& factors) {
    return mx::astype(mx::take(factors, indices, 0), mx::float32);
  };
  const mx::array scales = wide(scales_);
  const mx::array biases = format_.in_digits ? mx::zeros_like(scales) : wide(biases_);
  mx::array values = mx::dequantize(mx::take(codes_, indices, 0), scales, biases,
                                    format_.mlx_group(), format_.mlx_bits());
  if (!format_.in_digits) return values;

  const int count = scales.shape(0);
  const mx::array digits = mx::reshape(values, {count, -1, format_.group, 2});
  const mx::array offsets = format_.affine ? wide(biases_) : scales * -format_.zero();
  const mx::array places({1.0F, format_.base()});
  return mx::reshape(mx::sum(digits * places, 3) + mx::expand_dims(offsets, 2), {count, -1});
}

}  // namespace pd::mlx

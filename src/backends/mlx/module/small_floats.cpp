#include "backends/mlx/module/small_floats.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "backends/mlx/module/stacking.h"
#include "model/bit_stream.h"

namespace pd::mlx {

SmallFloats::SmallFloats(std::span<const Matrix> matrices, DType wanted, ThreadPool& pool)
    : scheme_(matrices.front().quantised->scheme()),
      type_(dtype_of(wanted)),
      codes_(
          scheme_.microscaled()
              ? allocate({total_rows(matrices), matrices[0].cols / 32 * scheme_.bits}, mx::uint32)
              : allocate({total_rows(matrices), matrices[0].cols}, mx::uint8)),
      scales_(allocate({codes_.shape(0), matrices[0].cols / scheme_.group},
                       scheme_.microscaled() ? mx::uint8 : mx::float32)) {
  const std::size_t code_bytes = codes_.nbytes() / codes_.shape(0);
  const std::size_t scale_bytes = scales_.nbytes() / codes_.shape(0);
  std::vector<float> row_scales(codes_.shape(0), 1);
  std::size_t first_row = 0;
  for (const Matrix& matrix : matrices) {
    copy_in_runs(matrix, pool, [&](Range rows) {
      CodedRow coded(scheme_, matrix.cols);
      for (int row = rows.begin; row < rows.end; ++row) {
        const std::size_t to = first_row + row;
        matrix.quantised->decode(row, coded);
        pack_codes(coded.codes, scheme_.bits, codes_.data<std::byte>() + to * code_bytes);
        std::byte* scales = scales_.data<std::byte>() + to * scale_bytes;
        if (scheme_.microscaled()) {
          std::memcpy(scales, coded.group_scales.data(), scale_bytes);
          row_scales[to] = coded.row_scale();
        } else {
          std::memcpy(scales, coded.scales.data(), scale_bytes);
        }
      }
    });
    first_row += matrix.rows;
  }
  if (std::ranges::all_of(row_scales, [](float scale) { return scale == 1; })) return;
  row_scales_.emplace(row_scales.begin(), mx::Shape{codes_.shape(0)});
  type_ = mx::float32;  // the product comes before these scales, and may outgrow f16
}

const char* SmallFloats::mode() const {
  if (scheme_.bits == 8) return "mxfp8";
  return scheme_.factor_type == FactorType::kE8M0 ? "mxfp4" : "nvfp4";
}

mx::array SmallFloats::expand(const mx::array& codes, const mx::array& scales) const {
  if (scheme_.microscaled()) {
    return mx::dequantize(codes, scales, std::nullopt, scheme_.group, scheme_.bits, mode(),
                          std::nullopt, mx::float32);
  }
  const int count = codes.shape(0);
  const mx::array values =
      mx::reshape(mx::from_fp8(codes, mx::float32), {count, -1, scheme_.block});
  return mx::reshape(values * mx::expand_dims(scales, 2), {count, -1});
}

std::size_t SmallFloats::expanded_bytes(const Matrix& matrix) {
  if (!matrix.quantised) return 0;
  const Scheme& scheme = matrix.quantised->scheme();
  return holds(scheme) && !scheme.microscaled() ? sizeof(float) * matrix.rows * matrix.cols : 0;
}

mx::array SmallFloats::expand_and_multiply(const mx::array& x, const Picks* picks) const {
  const int count = x.shape(0);
  if (!picks || count >= picks->count) return plain_product(x, expand(codes_, scales_), picks);
  // Few rows expand only their own experts.
  const auto picked = [&](const mx::array& all) { return mx::flatten(picks->take(all), 0, 1); };
  const Picks in_turn = {mx::arange(count), count};
  return plain_product(x, expand(picked(codes_), picked(scales_)), &in_turn);
}

mx::array SmallFloats::multiply(const mx::array& x, const Picks* picks) const {
  if (!scheme_.microscaled()) return mx::astype(expand_and_multiply(x, picks), type_);
  mx::array product = quantised_product(
      x, {codes_, scales_, std::nullopt, scheme_.group, scheme_.bits, mode()}, type_, picks);
  if (!row_scales_) return product;
  return product * (picks ? picks->take(*row_scales_) : *row_scales_);
}

mx::array SmallFloats::rows(const mx::array& indices) const {
  mx::array values = expand(mx::take(codes_, indices, 0), mx::take(scales_, indices, 0));
  if (!row_scales_) return values;
  return values * mx::expand_dims(mx::take(*row_scales_, indices, 0), 1);
}

}  // namespace pd::mlx

#include "backends/mlx/module/blocks.h"

#include <mlx/random.h>

#include <cstring>

#include "backends/mlx/module/block_kernel.h"
#include "backends/mlx/module/stacking.h"
#include "model/bit_stream.h"

namespace pd::mlx {
namespace {

// Our kernel reads the weights again for each token.
constexpr int kFewTokens = 8;

// The last axis in pairs, as the first of each pair and the second.
std::vector<mx::array> unpair(const mx::array& pairs) {
  std::vector<mx::array> both = mx::split(mx::unflatten(pairs, 1, {-1, 2}), 2, 2);
  for (mx::array& half : both) half = mx::squeeze(half, 2);
  return both;
}

// Gives codes of 2 or 3 bits 4 bits each: a word's fours are moved apart, then its twos and ones.
mx::array widen_codes(const mx::array& codes, int bits) {
  const mx::array bytes = mx::unflatten(mx::view(codes, mx::uint8), 1, {-1, bits});
  mx::array words(0U);
  for (int i = 0; i < bits; ++i)
    words = words | (mx::astype(part(bytes, 2, {i, i + 1}), mx::uint32) << mx::array(8U * i));
  for (unsigned count = 4; count > 0; count /= 2) {
    unsigned staying = 0;
    for (unsigned at = 0; at < 32; at += 8 * count) staying |= ((1U << bits * count) - 1) << at;
    const mx::array moving = words & mx::array(staying << bits * count);
    words = (words & mx::array(staying)) | (moving << mx::array((4 - bits) * count));
  }
  return mx::squeeze(words, 2);
}

}  // namespace

Blocks::Product& Blocks::product() {
  // Never destroyed, since MLX's statics may go first.
  static auto* const chosen = new Product([]() -> Product {
    try {
      if (Product kernel = make_block_kernel(); kernel && is_right(kernel)) return kernel;
    } catch (const std::exception&) {
      return {};  // Metal could not compile it
    }
    return {};
  }());
  return *chosen;
}

bool Blocks::holds(const Scheme& scheme) {
  return scheme == grouped_scheme(scheme.bits) && product();
}

Blocks::Blocks(const Scheme& scheme, int rows, int cols)
    : scheme_(scheme),
      arrays_{allocate({rows, cols / 16 * scheme.bits}, mx::uint16),
              allocate({rows, cols / 16}, mx::int8),
              allocate({rows, cols / scheme.block * (scheme.affine ? 2 : 1)}, mx::float16)} {}

Blocks::Blocks(std::span<const Matrix> matrices, ThreadPool& pool)
    : Blocks(matrices[0].quantised->scheme(), total_rows(matrices), matrices[0].cols) {
  int first_row = 0;
  for (const Matrix& matrix : matrices) {
    copy_in_runs(matrix, pool, [&](Range rows) { copy_rows(matrix, rows, first_row); });
    first_row += matrix.rows;
  }
}

void Blocks::copy_rows(const Matrix& matrix, Range rows, int first_row) {
  CodedRow coded(scheme_, matrix.cols);
  for (int row = rows.begin; row < rows.end; ++row) {
    const auto row_of = [&](mx::array& array) {
      return array.data<std::byte>() + array.nbytes() / array.shape(0) * (first_row + row);
    };
    matrix.quantised->decode(row, coded);
    pack_codes(coded.codes, scheme_.bits, row_of(arrays_.codes));
    std::byte* to = row_of(arrays_.groups);
    for (std::size_t i = 0; i < coded.group_scales.size(); ++i) {
      const bool shared = scheme_.has_small_factors();
      *to++ =
          static_cast<std::byte>(coded.group_scales[i] + (shared ? 16 * coded.group_mins[i] : 0));
      if (scheme_.affine && !shared) *to++ = static_cast<std::byte>(coded.group_mins[i]);
    }
    to = row_of(arrays_.blocks);
    for (std::size_t at = 0; at < coded.scales.size(); at += 2) {
      to = std::copy_n(&coded.scales[at], 2, to);
      if (scheme_.affine) to = std::copy_n(&coded.mins[at], 2, to);
    }
  }
}

std::size_t Blocks::most_bytes(const Matrix& matrix) {
  return matrix.rows * matrix.quantised->scheme().row_bytes(matrix.cols);
}

Packed Blocks::expand(const Arrays& arrays) const {
  const auto factors = [&](const mx::array& of_groups, const mx::array& of_blocks) {
    const mx::array each = mx::unflatten(of_groups, 1, {of_blocks.shape(1), -1});
    return mx::flatten(each * mx::expand_dims(mx::astype(of_blocks, mx::float32), 2), 1);
  };
  const mx::array codes = scheme_.bits < 4 ? widen_codes(arrays.codes, scheme_.bits)
                                           : mx::view(arrays.codes, mx::uint32);
  if (!scheme_.affine) return {scheme_, codes, factors(arrays.groups, arrays.blocks), std::nullopt};

  const mx::array nibble(15, mx::int8);
  const std::vector<mx::array> groups =
      scheme_.has_small_factors()
          ? std::vector{arrays.groups & nibble, (arrays.groups >> mx::array(4, mx::int8)) & nibble}
          : unpair(arrays.groups);
  const std::vector<mx::array> blocks = unpair(arrays.blocks);
  return {scheme_, codes, factors(groups[0], blocks[0]), factors(groups[1], blocks[1])};
}

mx::array Blocks::multiply(const mx::array& x, const Picks* picks) const {
  const mx::array wide = mx::astype(x, mx::float32);
  const int count = picks ? picks->count : 1;
  if (x.shape(0) > std::max(kFewTokens, count)) return expand(arrays_).multiply(wide, picks);
  const mx::array experts = picks ? picks->experts : mx::zeros({x.shape(0)}, mx::int32);
  return product()(arrays_, scheme_.bits, wide, experts, arrays_.codes.shape(0) / count);
}

mx::array Blocks::rows(const mx::array& indices) const {
  const auto take = [&](const mx::array& all) { return mx::take(all, indices, 0); };
  return expand({take(arrays_.codes), take(arrays_.groups), take(arrays_.blocks)})
      .rows(mx::arange(indices.shape(0)));
}

bool Blocks::is_right(const Product& product) {
  constexpr int kHeight = 14;
  constexpr int kCols = 768;
  const mx::array key = mx::random::key(1);
  const Picks picks = {mx::array({1, 0, 1}), 2};
  const mx::array x = mx::random::normal({3, kCols}, mx::float32, key);
  for (int bits = 2; bits <= 6; ++bits) {
    Blocks sample(grouped_scheme(bits), picks.count * kHeight, kCols);
    auto& [codes, groups, blocks] = sample.arrays_;
    codes = mx::random::bits(codes.shape(), 2, key);
    groups = mx::view(mx::random::bits(groups.shape(), 1, key), mx::int8);
    blocks = mx::random::normal(blocks.shape(), mx::float16, key);
    const mx::array expected = sample.expand(sample.arrays_).multiply(x, &picks);
    const mx::array found = product(sample.arrays_, bits, x, picks.experts, kHeight);
    if (!mx::all(mx::abs(found - expected) < 1e-3F * mx::max(mx::abs(expected))).item<bool>())
      return false;
  }
  return true;
}

}  // namespace pd::mlx

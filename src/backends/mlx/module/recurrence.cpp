#include "backends/mlx/module/recurrence.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

namespace pd::mlx {
namespace {

mx::array transposed(const mx::array& matrices) { return mx::swapaxes(matrices, -1, -2); }

// [tokens, heads, heads, n] as [chunks, heads, heads, size, n]. The zeros that fill the last chunk
// are tokens that neither decay nor write.
mx::array chunked(mx::array x, int size) {
  mx::Shape filling = x.shape();
  filling[0] = round_up(x.shape(0), size) - x.shape(0);
  if (filling[0] > 0) x = mx::concatenate({x, mx::zeros(filling)}, 0);
  return mx::moveaxis(mx::unflatten(x, 0, {-1, size}), 1, 3);
}

// The inverse of I + L, where L is what lies below the diagonal of `matrices`. Their size is a
// power of 2, and at least 2.
//
// MLX has no solver on a GPU, and the terms of the series in L grow huge and cancel when keys
// repeat. So the inverted blocks on the diagonal are doubled in size until one is left:
//   inverse [A 0; B C] = [inverse A, 0; -(inverse C) B (inverse A), inverse C]
mx::array invert_unit_lower(const mx::array& matrices) {
  const int size = matrices.shape(-1);
  const auto below_blocks = [&](int block) {
    mx::array mask = allocate({size, size}, DType::kF32);
    for (int at = 0; at < size * size; ++at) {
      const int row = at / size / block;
      mask.data<float>()[at] = row % 2 == 1 && at % size / block == row - 1 ? 1 : 0;
    }
    return matrices * mask;
  };
  mx::array inverse = mx::eye(size) - below_blocks(1);
  for (int block = 2; block < size; block *= 2) {
    inverse = mx::addmm(inverse, mx::matmul(inverse, below_blocks(block)), inverse, -1);
  }
  return inverse;
}

}  // namespace

Recurrence::Recurrence(bool delta)
    : delta_(delta), update_(fuse([delta](const Operands& in) {
        const mx::array decay = mx::exp(in[1]);
        return decay * in[0] + in[2] * (in[3] * (delta ? in[4] - decay * in[5] : in[4]));
      })) {}

mx::array Recurrence::operator()(const Tokens& tokens, mx::array& memory) const {
  return tokens.v.shape(0) == 1 ? one_token(tokens, memory) : in_chunks(tokens, memory);
}

mx::array Recurrence::one_token(const Tokens& token, mx::array& memory) const {
  const auto row = [](const mx::array& x) { return mx::moveaxis(x, 0, 2); };
  const mx::array k = row(token.k);
  Operands operands = {memory, row(token.log_decay), transposed(k), row(token.strength),
                       row(token.v)};
  if (delta_) operands.push_back(mx::matmul(k, memory));
  memory = update_(operands);
  return mx::moveaxis(mx::matmul(row(token.q), memory), 2, 0);
}

// What happens inside a chunk is computed for all chunks at once. Only S passes from one to the
// next.
mx::array Recurrence::in_chunks(const Tokens& tokens, mx::array& memory) const {
  const int count = tokens.v.shape(0);
  const int size = std::min(kChunk, static_cast<int>(std::bit_ceil<unsigned>(count)));
  const mx::array q = chunked(tokens.q, size);
  const mx::array k = chunked(tokens.k, size);
  const mx::array log_decay = chunked(tokens.log_decay, size);
  const mx::array strength = chunked(tokens.strength, size);

  // [i, j] is what is left at token i of token j's write. Each has its own sum of logarithms, since
  // a difference of running sums would lose weak decays that follow a strong one.
  const mx::array after = mx::where(mx::tri(size, size, -1, mx::bool_), log_decay, mx::array(0.0F));
  const mx::array between = mx::tril(mx::exp(mx::cumsum(after, -2)));
  const mx::array since_start = mx::exp(mx::cumsum(log_decay, -2));
  const Range last = {size - 1, size};
  const mx::array whole_decay = part(since_start, 3, last);
  const mx::array keys_at_end = transposed(k * transposed(part(between, 3, last)));

  // A chunk's w is fresh - recalled S, with S as it is at the chunk's start.
  mx::array fresh = strength * chunked(tokens.v, size);
  std::optional<mx::array> recalled;
  if (delta_) {
    const mx::array solve = invert_unit_lower(strength * between * mx::matmul(k, transposed(k)));
    fresh = mx::matmul(solve, fresh);
    recalled = mx::matmul(solve * transposed(strength * since_start), k);
  }

  std::vector<mx::array> writes;
  std::vector<mx::array> reads;
  mx::array s = mx::expand_dims(memory, 0);
  for (int chunk = 0; chunk < q.shape(0); ++chunk) {
    const auto own = [&](const mx::array& all) { return part(all, 0, {chunk, chunk + 1}); };
    reads.push_back(mx::matmul(own(q), s));
    writes.push_back(recalled ? mx::addmm(own(fresh), own(*recalled), s, -1) : own(fresh));
    s = mx::addmm(own(whole_decay) * s, own(keys_at_end), writes.back());
  }
  memory = mx::squeeze(s, 0);

  const mx::array y = mx::addmm(since_start * mx::concatenate(std::move(reads), 0),
                                between * mx::matmul(q, transposed(k)),
                                recalled ? mx::concatenate(std::move(writes), 0) : fresh);
  return part(mx::flatten(mx::moveaxis(y, 3, 1), 0, 1), 0, {0, count});
}

}  // namespace pd::mlx

// Recurrent layers, a chunk at a time. Padding is made to neither decay a state nor write to it.

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "backends/coreml/graph/mixers.h"

namespace pd::coreml {
namespace {

// Gives the input as an output too, and the driver keeps its last real columns.
Variable convolve(Parts& ops, const ConvSpec& spec, const ConvWeights& w, const Variable& input) {
  const Variable fresh = ops.output(input, feature::fresh("conv", ops.layer()));
  const Variable past =
      ops.input(feature::past("conv", ops.layer()), {1, spec.channels, 1, spec.taps - 1});
  std::vector<float> taps(w.weights.size());
  for (std::size_t i = 0; i < taps.size(); ++i)
    taps[i] = w.weights[i % spec.taps * spec.channels + i / spec.taps];
  const Variable kernel = ops.numbers({spec.channels, 1, 1, spec.taps}, taps, "convolution");
  const Variable bias = ops.numbers({spec.channels}, w.bias, "convolution");
  return ops.watch(ops.conv(ops.concat({past, fresh}, 3), kernel, &bias));
}

// max(x, 0) + ln(1 + e), where e = exp(-|x|). The hardware's own table is off by more than the
// small steps of a long memory, so the logarithm is a polynomial, which is within 0.02% of it.
Variable softplus(Parts& ops, const Variable& x) {
  constexpr std::array kTerms = {-0.15603F, 0.30468F, -0.49637F, 0.99989F};
  const Variable e = ops.exp(ops.times(ops.abs(x), -1));
  Variable sum = ops.times(e, 0.04106F);
  for (const float term : kTerms) sum = ops.mul(ops.add(sum, ops.scalar(term)), e);
  return ops.add(ops.maximum(x, ops.scalar(0)), sum);
}

// The table behind Parts::sigmoid errs the same way for every token, and a state would add that up.
Variable exact_sigmoid(Parts& ops, const Variable& x) {
  return ops.exp(ops.times(softplus(ops, ops.times(x, -1)), -1));
}

Variable exact_silu(Parts& ops, const Variable& x) { return ops.mul(x, exact_sigmoid(ops, x)); }

// From [1, key_heads, size, chunk] to a copy for each head.
Variable for_each_head(Parts& ops, const LinearAttentionSpec& spec, const Variable& x) {
  const std::vector copies(spec.heads / spec.key_heads, x);
  return ops.to_heads(ops.concat(copies, spec.tiled ? 1 : 2), spec.key_dim);
}

// Each is the exponential of a sum of `logs`, [1, heads, 1, chunk]. A difference of running sums
// would lose its digits in f16, so a product adds up each one's own terms.
struct Decays {
  Variable from_start;  // up to each token
  Variable to_end;      // from each token
  Variable between;     // [j][i] is from token j to token i, or 0 if i comes first

  Decays(Parts& ops, const Variable& logs) {
    const Variable up_to = ops.pattern("up to", 1, std::less_equal());
    const Variable after = ops.pattern("after", 1, std::less());
    from_start = ops.exp(ops.matmul(logs, false, up_to, false));
    to_end = ops.exp(ops.matmul(logs, false, after, true));
    between = ops.mul(ops.exp(ops.matmul(ops.mul(logs, after), false, up_to, false)), up_to);
  }
};

// The inverse of I + the part of `a` above its diagonal. That of blocks of one size gives that of
// blocks twice as large, which is as stable as substitution and takes two products.
Variable invert(Parts& ops, const Variable& a) {
  Variable inverse = ops.pattern("identity", 1, std::equal_to());
  for (int size = 1; size < ops.layout.chunk; size *= 2) {
    Variable corners =
        ops.mul(a, ops.pattern(fmt::format("corners {}", size), 1, [size](int j, int i) {
          return j / size % 2 == 0 && i / size == j / size + 1;
        }));
    if (size > 1)
      corners = ops.matmul(ops.matmul(inverse, false, corners, false), false, inverse, false);
    inverse = ops.sub(inverse, corners);
  }
  return inverse;
}

}  // namespace

Variable mix(Parts& ops, const ShortConvSpec& spec, const RecurrentWeights& w, const Variable& x) {
  const Variable first = ops.linear(x, ops.weight(w.k, "input projection"));
  const Variable product = ops.mul(first, ops.linear(x, ops.weight(w.v, "input projection")));
  if (ops.is_last()) return ops.output(product, feature::fresh("conv", ops.layer()));
  const Variable y = ops.times(convolve(ops, spec.conv, w.conv, product), kBranchScale);
  const Variable gated = ops.mul(y, ops.linear(x, ops.weight(w.gate, "gate")));
  return ops.linear(ops.watch(gated), ops.weight(w.out, "output projection"));
}

// A token is a column. With S as the state before the chunk, and D as Decays::between:
//   the delta rule writes W = strength (V - from_start S'K) (I + strength D K'K)^-1
//   Y = from_start S'Q + W (D K'Q), and the state becomes (the whole decay) S + (to_end K) W'
Variable mix(Parts& ops, const LinearAttentionSpec& spec, const RecurrentWeights& w,
             const Variable& x) {
  const int chunk = ops.layout.chunk;
  const int k_dim = spec.k_dim();
  const auto per_head = [&](const std::vector<float>& values) {
    return ops.numbers({1, spec.heads, 1, 1}, values, "recurrence");
  };
  // These few rows would save no room, and their errors add up over the tokens.
  const auto exactly = [&](const Matrix& matrix, const char* name) {
    Weight weight = ops.weight(matrix, name);
    weight.stays_f16 = true;
    return weight;
  };
  const Variable projected = ops.concat({ops.linear(x, ops.weight(w.q, "query projection")),
                                         ops.linear(x, ops.weight(w.k, "key projection")),
                                         ops.linear(x, ops.weight(w.v, "value projection"))},
                                        1);
  const Variable mixed = exact_silu(ops, convolve(ops, spec.conv(), w.conv, projected));
  const auto size = static_cast<float>(spec.key_dim);
  const auto keys_at = [&](int first) {
    Variable part = ops.to_heads(ops.slice(mixed, 1, {first, first + k_dim}), spec.key_dim);
    const float eps = LinearAttentionSpec::kUnitEps / size;
    if (spec.is_delta())
      part = first == 0 ? ops.unit(part, 2, eps) : ops.norm(part, 2, eps, {}, 1 / std::sqrt(size));
    return for_each_head(ops, spec, part);
  };
  const Variable k = keys_at(k_dim);
  const Variable v =
      ops.to_heads(ops.slice(mixed, 1, {2 * k_dim, 2 * k_dim + spec.v_dim()}), spec.value_dim);

  const Variable real = ops.input(feature::kReal, {1, 1, 1, chunk});
  const Variable steps =
      ops.mul(softplus(ops, ops.watch(ops.linear(x, exactly(w.step, "step"), w.step_bias))), real);
  // Below this nothing is left in f16, and sums might overflow.
  const Decays decays(ops, ops.maximum(ops.mul(steps, per_head(w.rate)), ops.scalar(-16)));
  const Variable state =
      ops.input(feature::past("state", ops.layer()), {1, spec.heads, spec.key_dim, spec.value_dim});
  const auto recall = [&](const Variable& keys) {
    return ops.mul(ops.watch(ops.matmul(state, true, keys, false)), decays.from_start);
  };
  const auto overlaps = [&](const Variable& keys) {
    return ops.mul(ops.watch(ops.matmul(k, true, keys, false)), decays.between);
  };

  Variable written;
  if (spec.is_delta()) {
    const Variable strengths =
        ops.mul(exact_sigmoid(ops, ops.linear(x, exactly(w.strength, "strength"))), real);
    const Variable inverse = invert(ops, ops.mul(overlaps(k), strengths));
    written =
        ops.matmul(ops.watch(ops.mul(ops.sub(v, recall(k)), strengths)), false, inverse, false);
  } else {
    written = ops.mul(v, steps);
  }
  const Variable kept = ops.mul(state, ops.slice(decays.from_start, 3, {chunk - 1, chunk}));
  const Variable added = ops.matmul(ops.mul(k, decays.to_end), false, ops.watch(written), true);
  ops.output(ops.add(kept, added), feature::fresh("state", ops.layer()));
  if (ops.is_last()) return x;

  const Variable q = keys_at(0);
  const Variable earlier = recall(q);
  Variable y = ops.add(earlier, ops.matmul(written, false, overlaps(q), false));
  const Variable gate = exact_silu(ops, ops.linear(x, ops.weight(w.gate, "gate")));
  if (spec.is_delta()) {
    // The norm undoes the queries' length. Their proper one would take y towards underflow.
    y = ops.norm(ops.to_heads(y, spec.norm_size), 2, spec.norm_eps * size * (size + 1), w.norm,
                 kBranchScale);
    y = ops.mul(ops.to_channels(y), gate);
  } else {
    y = ops.to_channels(ops.add(ops.watch(y), ops.mul(v, per_head(w.skip))));
    y = ops.to_heads(ops.mul(y, gate), spec.norm_size);
    y = ops.to_channels(ops.norm(y, 2, spec.norm_eps, w.norm, kBranchScale));
  }
  return ops.linear(ops.watch(y), ops.weight(w.out, "output projection"));
}

}  // namespace pd::coreml

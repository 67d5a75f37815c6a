#pragma once

#include "backends/mlx/module/elementwise.h"

namespace pd::mlx {

// The recurrence of a LinearAttentionSpec, in f32. For each token in turn:
//   S *= exp(log_decay); S += k w'; y = S' q
// where w is strength * v, or with the delta rule strength * (v - S' k).
//
// The heads lie along two axes, so that q and k can have size 1 along the one that shares them.
class Recurrence {
 public:
  static constexpr int kChunk = 64;  // tokens; a power of 2

  // Each is [tokens, heads, heads, ...].
  struct Tokens {
    mx::array q, k;                 // key_dim
    mx::array v;                    // value_dim
    mx::array log_decay, strength;  // 1
  };

  explicit Recurrence(bool delta);

  // Gives y, in the shape of v. It takes `memory`, which is S as [heads, heads, key_dim,
  // value_dim], from before the tokens to after them.
  mx::array operator()(const Tokens& tokens, mx::array& memory) const;

 private:
  mx::array one_token(const Tokens& token, mx::array& memory) const;
  mx::array in_chunks(const Tokens& tokens, mx::array& memory) const;

  bool delta_;
  Kernel update_;  // the next S, of S, log_decay, k, strength, v, and for the delta rule S' k
};

}  // namespace pd::mlx

#pragma once

#include "backends/mlx/module/arrays.h"
#include "backends/mlx/module/elementwise.h"

namespace pd::mlx {

// KV in 8 bits, as device/kv_q8.h defines it. Each array has a head along its last axis.
class KvCoder {
 public:
  struct Coded {
    mx::array codes;   // int8
    mx::array scales;  // uint8, one for each block
  };

  explicit KvCoder(DType decoded_type);

  Coded encode(const mx::array& heads) const;
  mx::array decode(const Coded& coded) const;

 private:
  mx::array steps_;  // by scale
  Elementwise multiply_;
};

}  // namespace pd::mlx

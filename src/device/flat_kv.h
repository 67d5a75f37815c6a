#pragma once

#include <vector>

namespace pd {

// One layer's keys and values on the host, each [position][kv_head][head_dim].
template <class Number>
struct FlatKv {
  std::vector<Number> keys;
  std::vector<Number> values;
  std::vector<float> state;  // of a recurrent layer, after its last position
};

}  // namespace pd

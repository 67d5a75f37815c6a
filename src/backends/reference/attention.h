#pragma once

#include <span>

#include "backends/reference/ops.h"
#include "device/flat_kv.h"
#include "model/model.h"

namespace pd::reference {

using LayerKv = FlatKv<float>;

// `x` has `heads` heads for each position from `start` on.
void rotate(Vector& x, int heads, int head_dim, const Rope& rope, int start);

// `input` is the normed hidden state of the positions from `start` on. Their keys and values are
// appended to kv[layer], unless the layer reads another's.
Vector attention(const Model& model, int layer, int start, const Vector& input,
                 std::span<LayerKv> kv);

}  // namespace pd::reference

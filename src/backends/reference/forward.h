#pragma once

#include <vector>

#include "device/flat_kv.h"
#include "model/model.h"

// The model's arithmetic, in plain fp32. It is held to transformers, and every
// other back end is held to it.
namespace pd::reference {

// Holds one row for each token.
using Vector = std::vector<float>;

using LayerKv = FlatKv<float>;

Vector embed(const Model& model, const std::vector<Token>& tokens);

// Takes the hidden state `x` of the next positions through a layer, and appends their KV.
void run_layer(const Model& model, int layer, Vector& x, LayerKv& kv);

Vector logits(const Model& model, const Vector& x);

}  // namespace pd::reference

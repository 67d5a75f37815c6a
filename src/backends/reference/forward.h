#pragma once

#include <span>
#include <vector>

#include "backends/reference/attention.h"
#include "model/model.h"

// The model's arithmetic, in plain fp32. It is held to transformers, and every
// other back end is held to it.
namespace pd::reference {

Vector embed(const Model& model, const std::vector<Token>& tokens);
// The input of a prediction head, from its tokens' embeddings and the states they were drawn from.
Vector join(const Model& model, const Vector& embedded, const Vector& hidden);

// Takes the hidden state `x` of `tokens`, which begin at position `start`, through a layer, and
// appends their KV or advances its state, which begins afresh at position 0. `kv` is that of all
// the sequence's layers.
void run_layer(const Model& model, int layer, const std::vector<Token>& tokens, int start,
               Vector& x, std::span<LayerKv> kv);

Vector final_norm(const Model& model, const Vector& x);
Vector logits(const Model& model, const Vector& x);

}  // namespace pd::reference

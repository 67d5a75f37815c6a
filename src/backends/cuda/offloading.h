#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "device/backend.h"

namespace pd::cuda {

// Which of a model's weights stay on the host. The card keeps all KV and does all but the products
// with those. A few tokens go to the host for them, and for a long prompt they come to the card.
struct Offloading {
  struct Layer {
    bool mixer = false;         // its first and last projections
    bool feed_forward = false;  // its MLP, or its routed experts
  };

  std::vector<Layer> layers;  // empty if all is on the card
  // For the embedding and the layers' inputs, which are only looked up, in pinned memory.
  std::size_t table_bytes = 0;
  // On the card: a layer that is being streamed, or else the experts that were lately chosen.
  std::size_t pool_bytes = 0;
  int step_tokens = 0;
  Capacity::Streaming streaming;

  // About what it comes to.
  std::size_t card_weight_bytes = 0;
  std::size_t host_weight_bytes = 0;
  std::size_t working_bytes = 0;
  std::size_t kv_bytes = 0;

  bool any() const { return !layers.empty(); }
  // Such as "the experts of 30 layers".
  std::string describe(const ModelSpec& spec) const;
};

struct Room {
  std::size_t card_bytes = 0;
  double link_bytes_a_second = 0;
  bool pins_tables = true;
};

// Leaves as little as it can on the host: routed experts first, then MLPs, then mixers. None if the
// rest and the KV still do not fit. It depends on no measurement, so rounding does not either.
std::optional<Offloading> plan_offloading(const Model& model, const RunnerOptions& options,
                                          const Room& room);

// For tests: one that takes a small model and short prompts through all that a large one meets.
Offloading crowded_plan(const Model& model, bool pins_tables);

}  // namespace pd::cuda

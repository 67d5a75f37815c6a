#include "model/layer_weights.h"

namespace pd {

std::vector<const Matrix*> LayerWeights::matrices() const {
  std::vector<const Matrix*> all = {&attention.q,    &attention.k,   &attention.v,
                                    &attention.gate, &attention.out, &mlp.gate,
                                    &mlp.up,         &mlp.down,      &experts.router};
  for (const MlpWeights& one : experts.each) all.insert(all.end(), {&one.gate, &one.up, &one.down});
  all.insert(all.end(), {&input.projection, &input.gate, &input.out});
  std::erase_if(all, [](const Matrix* matrix) { return matrix->rows == 0; });
  return all;
}

std::vector<const std::vector<float>*> LayerWeights::vectors() const {
  std::vector all = {&mixer_norm, &mixer_output_norm, &feed_forward_norm, &feed_forward_output_norm,
                     &input.out_norm};
  all.insert(all.end(), {&attention.q_bias, &attention.k_bias, &attention.v_bias, &attention.q_norm,
                         &attention.k_norm, &attention.sinks, &attention.out_bias});
  all.insert(all.end(), {&experts.router_bias, &experts.router_norm, &experts.norm,
                         &experts.output_norm, &experts.dense_output_norm, &experts.scales});
  for (const MlpWeights& one : experts.each) {
    all.insert(all.end(), {&one.gate_bias, &one.up_bias, &one.down_bias});
  }
  return all;
}

}  // namespace pd

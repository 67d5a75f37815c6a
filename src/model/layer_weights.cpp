#include "model/layer_weights.h"

namespace pd {

std::vector<const Matrix*> LayerWeights::matrices() const {
  std::vector<const Matrix*> all = {&attention.q, &attention.k, &attention.v, &attention.gate,
                                    &attention.out};
  all.insert(all.end(),
             {&latent.q_down, &latent.q_plain, &latent.q_rope, &latent.latent, &latent.k_rope});
  for (const Matrix& one : latent.k_up) all.push_back(&one);
  for (const Matrix& one : latent.v_up) all.push_back(&one);
  all.insert(all.end(), {&latent.out, &recurrent.q, &recurrent.k, &recurrent.v, &recurrent.gate,
                         &recurrent.step, &recurrent.strength, &recurrent.out});
  all.insert(all.end(), {&mlp.gate, &mlp.up, &mlp.down, &experts.router});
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
  all.insert(all.end(), {&experts.choice_bias, &experts.shared_gate, &latent.q_norm,
                         &latent.latent_norm, &recurrent.conv.weights, &recurrent.conv.bias,
                         &recurrent.step_bias, &recurrent.rate, &recurrent.skip, &recurrent.norm});
  return all;
}

std::size_t LayerWeights::bytes() const {
  std::size_t total = 0;
  for (const Matrix* matrix : matrices()) total += matrix->bytes();
  return total;
}

}  // namespace pd

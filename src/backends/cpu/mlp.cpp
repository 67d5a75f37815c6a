#include "backends/cpu/mlp.h"

#include <algorithm>

namespace pd::cpu {

void Mlps::run(std::span<const Call> calls) {
  const auto floats_of = [&](const Call& call) {
    return static_cast<std::size_t>(projector_.tokens(call.input)) * call.spec->width;
  };
  std::size_t total = 0;
  for (const Call& call : calls) total += floats_of(call);
  auto* gate = gate_.fit<float>(total);
  auto* up = up_.fit<float>(total);

  inputs_.clear();
  ungated_.clear();
  for (const Call& call : calls) {
    if (call.spec->has_gate()) {
      projector_.add_gated(call.input, *call.weights, call.spec->activation, gate, up);
    } else {
      constexpr std::size_t kPiece = 1 << 15;
      projector_.add(call.input, call.weights->up, {gate});
      for (std::size_t at = 0; at < floats_of(call); at += kPiece) {
        ungated_.emplace_back(gate + at, std::min(kPiece, floats_of(call) - at));
      }
    }
    inputs_.push_back({gate, projector_.tokens(call.input)});
    gate += floats_of(call);
    up += floats_of(call);
  }
  projector_.run();
  pool_.run(static_cast<int>(ungated_.size()), [&](int task, int /*thread*/) {
    const std::span<float> piece = ungated_[task];
    kernels_.activate(Activation::kSquaredRelu, piece.data(), piece.data(),
                      static_cast<int>(piece.size()));
  });

  for (std::size_t i = 0; i < calls.size(); ++i) {
    projector_.add(projector_.add_input(inputs_[i]), calls[i].weights->down, calls[i].out);
  }
  projector_.run();
}

}  // namespace pd::cpu

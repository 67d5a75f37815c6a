#include "backends/mlx/module/convolution.h"

#include "backends/mlx/module/loading.h"

namespace pd::mlx {

Convolution::Convolution(const ConvSpec& spec, const ConvWeights& w, bool then_silu)
    : spec_(spec), sum_(fuse([taps = spec.taps, then_silu](const Operands& in) {
        mx::array sum = in[taps];
        for (int tap = 0; tap < taps; ++tap) sum = sum + in[tap] * in[taps + 1 + tap];
        return then_silu ? silu(sum) : sum;
      })) {
  for (std::size_t at = 0; at < w.weights.size(); at += spec.channels) {
    factors_.push_back(upload(std::span(w.weights).subspan(at, spec.channels)));
  }
  factors_.push_back(upload(w.bias));
}

Convolution::Result Convolution::operator()(const mx::array& input,
                                            const Snapshots<State>& states) const {
  const int rows = input.shape(0);
  const int size = static_cast<int>(spec_.state_size());
  const mx::array before =
      states.empty() ? mx::zeros({size}) : part(states.newest().front(), 0, {0, size});
  const mx::array all = mx::concatenate({mx::reshape(before, {-1, spec_.channels}), input}, 0);
  Operands operands = factors_;
  for (int tap = 0; tap < spec_.taps; ++tap) operands.push_back(part(all, 0, {tap, tap + rows}));
  // A view would keep all of a long step's inputs in memory.
  const mx::array latest = mx::flatten(part(all, 0, {rows, all.shape(0)}));
  return {sum_(operands), rows == 1 ? latest : mx::contiguous(latest)};
}

}  // namespace pd::mlx

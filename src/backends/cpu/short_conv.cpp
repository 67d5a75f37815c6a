#include "backends/cpu/short_conv.h"

#include <algorithm>

namespace pd::cpu {

void ShortConvMixer::run(const ShortConvSpec& spec, int layer, bool outputs_only,
                         Projector::Output out) {
  const LayerWeights& w = batch_.model.layers[layer];
  const Weights::Recurrent& matrices = batch_.weights->layer(layer).recurrent;
  Projector& projector = batch_.projector;
  const int channels = spec.conv.channels;
  const int input = projector.add_input(batch_.normed(w.mixer_norm));
  projector.add(input, matrices.k, {k_.reshape(batch_.size(), channels)});
  projector.add(input, matrices.v, {v_.reshape(batch_.size(), channels)});
  projector.add(input, matrices.gate, {gate_.reshape(batch_.size(), channels)});
  projector.run();

  const auto run_part = [&](const Segment& segment, int /*row*/, int part) {
    const int first = part * kConvChannels;
    const int size = std::min(kConvChannels, channels - first);
    segment.for_each_run(layer, [&](Range rows, float* state, const float* before) {
      copy_channels(spec.conv, {first, first + size}, before, state);
      batch_.kernels.convolve({.spec = spec.conv,
                               .size = size,
                               .weights = &w.recurrent.conv.weights[first],
                               .bias = &w.recurrent.conv.bias[first],
                               .state = state + first,
                               .tokens = rows.size(),
                               .stride = static_cast<std::size_t>(channels),
                               .values = v_.row(rows.begin) + first,
                               .factors = k_.row(rows.begin) + first,
                               .gates = gate_.row(rows.begin) + first});
    });
  };
  batch_.for_each_segment(ceil_div(channels, kConvChannels), run_part);

  if (outputs_only) batch_.keep_output_rows({&v_});
  if (!batch_.rows.empty()) projector.project({v_.data(), batch_.size()}, matrices.out, out);
}

}  // namespace pd::cpu

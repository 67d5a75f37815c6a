#include "backends/mlx/module/short_conv.h"

namespace pd::mlx {

ShortConv::ShortConv(int layer, const ShortConvSpec& spec, const RecurrentWeights& w,
                     Loading& loading)
    : layer_(layer),
      in_({w.k, w.v, w.gate}, loading.inner(), loading.pool),
      convolve_(spec.conv, w.conv, /*then_silu=*/false),
      out_({w.out}, loading.inner(), loading.pool),
      times_(fuse(
          [](const mx::array& a, const mx::array& b) { return mx::astype(a, mx::float32) * b; })) {}

mx::array ShortConv::operator()(const mx::array& x, std::span<const Segment> segments) const {
  const std::vector<mx::array> in = mx::split(in_(x), 3, 1);
  const mx::array products = times_(in[0], in[1]);
  const mx::array mixed = map_runs(segments, [&](const Segment& segment) {
    Snapshots<State>& states = (*segment.states)[layer_];
    const auto [output, state] = convolve_(part(products, 0, segment.rows), states);
    states.add(segment.positions().end, {state});
    return output;
  });
  // It is a product of three projections, with no norm after them.
  return out_.unbounded(times_(in[2], mixed));
}

}  // namespace pd::mlx

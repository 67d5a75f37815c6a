#include "backends/coreml/group_pass.h"

#include <cmath>
#include <map>

#include "base/error.h"
#include "base/system.h"

namespace pd::coreml {

GroupPass::GroupPass(const ModelSpec& spec, const Layout& layout, LoadedPackage& package,
                     Range layers, std::span<LayerKv> kv, int start)
    : spec_(spec), layout_(layout), package_(package), layers_(layers) {
  const std::size_t width = spec.kv_width(0);
  const auto add = [&](Stream stream, int layer) {
    if (!std::isfinite(largest_magnitude(std::span(*stream.stored).first(start * width)))) {
      fail("fp16 overflow in the KV that layer {} was handed; prefill on another device", layer);
    }
    // Zeros, because a mask does not hide a NaN.
    if (layout.attends(layer)) stream.past.resize(width * layout.past);
    stream.fresh.resize(width * layout.chunk);
    extend_past(streams_.emplace_back(std::move(stream)), {0, start});
  };
  for (int layer = layers.begin; layer < layers.end; ++layer) {
    add({feature::past_keys(layer), feature::new_keys(layer), &kv[layer].keys}, layer);
    add({feature::past_values(layer), feature::new_values(layer), &kv[layer].values}, layer);
  }
}

void GroupPass::extend_past(Stream& stream, Range positions) const {
  if (stream.past.empty()) return;
  const std::size_t width = spec_.kv_width(0);
  transpose(stream.stored->data() + positions.begin * width, width, positions.size(),
            spec_.kv_width(0), stream.past.data() + positions.begin, layout_.past);
}

float GroupPass::check(std::span<const Half> output, Range positions) const {
  float largest = 0;
  for (std::size_t row = 0; row < output.size(); row += layout_.chunk) {
    const float size = largest_magnitude(output.subspan(row, positions.size()));
    if (!std::isfinite(size)) {
      fail(
          "fp16 overflow or NaN in layers {} to {}, at positions {} to {}; prefill on another "
          "device",
          layers_.begin, layers_.end - 1, positions.begin, positions.end - 1);
    }
    largest = std::max(largest, size);
  }
  return largest;
}

void GroupPass::run(const Chunk& chunk, std::vector<Half>& hidden, PrefillStatistics& statistics) {
  const Range positions = chunk.positions();
  const Chunk::Tables tables = chunk.rope_tables(spec_.ropes.front());
  Inputs inputs = {
      {feature::kHiddenIn, hidden}, {feature::kCos, tables.cos}, {feature::kSin, tables.sin}};
  Outputs outputs;
  std::map<int, std::vector<Half>> masks;
  for (int layer = layers_.begin; layer < layers_.end; ++layer) {
    const int window = layout_.windows[layer];
    if (!layout_.attends(layer) || masks.contains(window)) continue;
    inputs[feature::mask(window)] = masks[window] = chunk.mask(window);
  }
  for (Stream& stream : streams_) {
    if (!stream.past.empty()) inputs[stream.past_name] = stream.past;
    outputs[stream.new_name] = stream.fresh;
  }
  std::vector<Half> result;
  if (layout_.attends(layers_.end - 1)) {
    result.resize(hidden.size());
    outputs[feature::kHiddenOut] = result;
  }

  const Clock::time_point began = Clock::now();
  ++statistics.calls;
  package_.predict(inputs, outputs);
  statistics.call_ms += milliseconds(Clock::now() - began);
  float& largest = statistics.largest_activation;
  largest = std::max(largest, package_.largest_activation());
  for (const auto& output : outputs) largest = std::max(largest, check(output.second, positions));

  const std::size_t width = spec_.kv_width(0);
  for (Stream& stream : streams_) {
    stream.stored->resize(positions.end * width);
    transpose(stream.fresh.data(), layout_.chunk, spec_.kv_width(0), positions.size(),
              stream.stored->data() + positions.begin * width, width);
    extend_past(stream, positions);
  }
  hidden = std::move(result);
}

}  // namespace pd::coreml

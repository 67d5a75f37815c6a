#include "backends/coreml/group_pass.h"

#include <cmath>

#include "base/system.h"

namespace pd::coreml {

void GroupPass::write(const std::string& name, std::span<const Half> columns) {
  if (function_->has_input(name)) function_->write(name, {0, layout_.chunk}, columns);
}

// What is not finite must not get in: it would stay there, and a mask does not hide it.
void GroupPass::write_handed(const char* part, int layer, Range columns,
                             std::span<const Half> numbers) {
  if (!std::isfinite(largest_magnitude(numbers)))
    fail("fp16 overflow in the KV that layer {} was handed; prefill on another device", layer);
  const std::string name = feature::past(part, layer);
  if (function_->has_input(name)) function_->write(name, columns, numbers);
}

void GroupPass::prepare_attention(const Chunk& chunk, int layer, const AttentionSpec& spec) {
  const int width = spec.kv_dim();
  const int window = layout_.window(spec);
  const int columns = layout_.columns(past_, window);
  const int end = chunk.positions().begin;
  for (const auto& [part, stored] :
       {std::pair("k", &kv_[layer].keys), std::pair("v", &kv_[layer].values)}) {
    for (int first = std::max(held_, spec.first_visible(end)); first < end;) {
      const int column = first % columns;
      const int count = std::min(end - first, columns - column);
      write_handed(part, layer, {column, column + count},
                   transposed(&(*stored)[std::size_t{1} * first * width], width, count, width));
      first += count;
    }
    results_[feature::fresh(part, layer)].resize(std::size_t{1} * width * layout_.chunk);
  }

  if (const Rope& rope = model_.spec.ropes[spec.rope];
      rope.dim() > 0 && written_.insert(feature::cos(spec.rope)).second) {
    const Chunk::Tables tables = chunk.rope_tables(rope);
    write(feature::cos(spec.rope), tables.cos);
    write(feature::sin(spec.rope), tables.sin);
  }
  if (layer == layout_.last_layer) return;
  if (spec.query_growth.gain != 0) write(feature::growth(layer), chunk.growth(spec.query_growth));
  if (written_.insert(feature::mask(window)).second) {
    const int last_axis = layout_.chunk + (layout_.head_by_head() ? 0 : columns);
    function_->write(feature::mask(window), {0, last_axis}, chunk.mask(window, columns));
  }
}

void GroupPass::prepare_state(int layer, const ConvSpec& conv) {
  const std::vector<Half> state = to_halves(kv_[layer].state);
  write_handed("conv", layer, {0, conv.taps - 1},
               transposed(state.data(), conv.channels, conv.taps - 1, conv.channels));
  results_[feature::fresh("conv", layer)].resize(std::size_t{1} * conv.channels * layout_.chunk);
  if (const auto* linear = std::get_if<LinearAttentionSpec>(&model_.spec.layers[layer].mixer)) {
    const auto memory = std::span(state).subspan(conv.state_size());
    write_handed("state", layer, {0, linear->value_dim}, memory);
    results_[feature::fresh("state", layer)].resize(memory.size());
  }
}

void GroupPass::prepare_layer_inputs(const Chunk& chunk) {
  write(feature::kEmbedded, chunk.embed(model_));
  const std::vector<Half> tables = chunk.layer_tables(model_);
  const std::size_t each = tables.size() / model_.spec.layer_count();
  for (int layer = layers_.begin; layer < layers_.end; ++layer)
    write(feature::table(layer), std::span(tables).subspan(layer * each, each));
}

void GroupPass::keep(int layer, Range positions) {
  const auto tokens_of = [&](const char* part) {  // [positions][width]
    const std::vector<Half>& result = results_.at(feature::fresh(part, layer));
    const auto width = static_cast<int>(result.size() / layout_.chunk);
    return transposed(result.data(), layout_.chunk, width, positions.size());
  };
  LayerKv& kv = kv_[layer];
  if (const std::size_t width = model_.spec.kv_width(layer); width > 0) {
    for (const auto& [part, stored] : {std::pair("k", &kv.keys), std::pair("v", &kv.values)}) {
      stored->resize(positions.end * width);
      std::ranges::copy(tokens_of(part), &(*stored)[positions.begin * width]);
    }
  } else if (const ConvSpec conv = conv_of(model_.spec.layers[layer].mixer); conv.channels > 0) {
    const std::size_t size = conv.state_size();
    const std::vector<Half> inputs = tokens_of("conv");
    const std::size_t fresh = std::min(inputs.size(), size);
    float* state = kv.state.data();
    std::shift_left(state, state + size, static_cast<std::ptrdiff_t>(fresh));
    convert(&inputs[inputs.size() - fresh], DType::kF16, state + size - fresh, DType::kF32, fresh);
    if (const auto memory = results_.find(feature::fresh("state", layer)); memory != results_.end())
      convert(memory->second.data(), DType::kF16, state + size, DType::kF32, memory->second.size());
  }
}

void GroupPass::run(const Chunk& chunk, std::vector<Half>& hidden, PrefillStatistics& statistics) {
  const Range positions = chunk.positions();
  const auto past = std::ranges::lower_bound(layout_.pasts, positions.begin);
  if (past == layout_.pasts.end())
    fail("the Neural Engine cannot start a chunk beyond position {}", layout_.pasts.back());
  if (*past != past_) {
    function_ = &function_for_(*past);
    past_ = *past;
    held_ = 0;
  }

  written_.clear();
  write(feature::kHiddenIn, hidden);
  write(feature::kReal, chunk.real_columns());
  if (function_->has_input(feature::kEmbedded)) prepare_layer_inputs(chunk);
  for (int layer = layers_.begin; layer < layers_.end; ++layer) {
    const Mixer& mixer = model_.spec.layers[layer].mixer;
    if (const auto* attention = std::get_if<AttentionSpec>(&mixer))
      prepare_attention(chunk, layer, *attention);
    if (const ConvSpec conv = conv_of(mixer); conv.channels > 0) prepare_state(layer, conv);
  }
  held_ = positions.begin;
  results_[feature::kPeak].resize(layout_.chunk);
  Outputs outputs;
  for (auto& [name, numbers] : results_) outputs[name] = numbers;
  if (layers_.end <= layout_.last_layer) outputs[feature::kHiddenOut] = hidden;

  const Clock::time_point began = Clock::now();
  ++statistics.calls;
  function_->predict(outputs);
  statistics.call_ms += milliseconds(Clock::now() - began);

  float& largest = statistics.largest_activation;
  largest = std::max(largest, function_->largest_activation());
  for (const auto& [name, numbers] : outputs) {
    const float size = largest_magnitude(numbers);
    if (!std::isfinite(size)) {
      fail(
          "fp16 overflow or NaN in layers {} to {}, at positions {} to {}; prefill on another "
          "device",
          layers_.begin, layers_.end - 1, positions.begin, positions.end - 1);
    }
    largest = std::max(largest, size);
  }
  for (int layer = layers_.begin; layer < layers_.end; ++layer) keep(layer, positions);
}

}  // namespace pd::coreml

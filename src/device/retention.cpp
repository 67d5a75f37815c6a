#include "device/retention.h"

#include <algorithm>

#include "device/kv_q8.h"

namespace pd {
namespace {

int owner_of_kv(const ModelSpec& spec, int layer) {
  const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
  return attention ? attention->kv_from.value_or(layer) : layer;
}

int widest_window_on(const ModelSpec& spec, int owner) {
  int widest = 0;
  for (int layer = owner; layer < spec.layer_count(); ++layer) {
    if (owner_of_kv(spec, layer) != owner) continue;
    const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
    if (!attention || attention->window == 0) return 0;
    widest = std::max(widest, attention->window);
  }
  return widest;
}

std::size_t bytes_in_layer(const ModelSpec& spec, int layer, std::size_t number_bytes) {
  const int width = spec.kv_width(layer);
  if (spec.kv_type != KvType::kQ8 || width == 0) return 2 * number_bytes * width;
  const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
  return attention ? 2 * attention->kv_heads * q8::bytes_for(attention->head_dim)
                   : q8::bytes_for(2 * width);
}

Range overlap_of(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

}  // namespace

int first_kept(int window, int position) {
  return window > 0 ? std::max(position - window, 0) / kPageTokens * kPageTokens : 0;
}

std::vector<Range> kept_ranges(int window, const Positions& held) {
  std::vector<Range> ranges;
  for (const int position : held) {
    const int first = first_kept(window, position);
    if (ranges.empty() || ranges.back().end < first) ranges.push_back({first});
    ranges.back().end = position;
  }
  return ranges;
}

Retention::Retention(const ModelSpec& spec, std::size_t number_bytes)
    : groups_(0), layers_(spec.layer_count()), state_bytes_(spec.state_bytes()) {
  for (int index = 0; index < spec.layer_count(); ++index) {
    Layer& layer = layers_[index];
    layer = {spec.kv_width(index), spec.state_size(index), layers_[owner_of_kv(spec, index)].group,
             bytes_in_layer(spec, index, number_bytes)};
    if (layer.width == 0) continue;
    const int window = widest_window_on(spec, index);
    layer.group =
        static_cast<int>(std::ranges::find(groups_, window, &Group::window) - groups_.begin());
    if (layer.group == std::ssize(groups_)) groups_.push_back({window});
    groups_[layer.group].position_bytes += layer.position_bytes;
    groups_[layer.group].slab_bytes += 2 * number_bytes * layer.width;
  }
}

bool Retention::keeps_all(int length) const {
  const auto has_all = [&](const Group& group) { return first_kept(group.window, length) == 0; };
  return (length == 0 || !is_recurrent()) && std::ranges::all_of(groups_, has_all);
}

int Retention::latest(const Positions& held, int wanted) const {
  const auto above = held.upper_bound(wanted);
  const int below = above == held.begin() ? 0 : *std::prev(above);
  if (is_recurrent() || above == held.end()) return below;
  // A position between two will do if each of its windows happens to be whole.
  for (const Group& group : groups_) {
    const Range needed = {first_kept(group.window, wanted), wanted};
    const auto covers = [&](Range kept) { return overlap_of(kept, needed) == needed; };
    if (std::ranges::none_of(kept_ranges(group.window, held), covers)) return below;
  }
  return wanted;
}

int Retention::full_attention_before(int position) const {
  int most = is_recurrent() ? std::max(position - 1, 0) : position;
  for (const Group& group : groups_) {
    if (group.window > 0) most = std::min(most, first_kept(group.window, position));
  }
  return most;
}

std::size_t Retention::bytes_by(std::size_t Group::* each, const Positions& held, int from,
                                int granule) const {
  std::size_t sum = state_bytes_ * std::distance(held.upper_bound(from), held.end());
  for (const Group& group : groups_) {
    for (const Range kept : kept_ranges(group.window, held)) {
      const std::size_t count = std::max(kept.end - std::max(kept.begin, from), 0);
      sum += group.*each * round_up<std::size_t>(count, granule);
    }
  }
  return sum;
}

std::size_t Retention::bytes(const Positions& held, int from, int granule) const {
  return bytes_by(&Group::position_bytes, held, from, granule);
}

std::size_t Retention::slab_bytes(const Positions& held, int from) const {
  return bytes_by(&Group::slab_bytes, held, from, 1);
}

std::size_t Retention::position_bytes() const {
  std::size_t total = 0;
  for (const Group& group : groups_) total += group.position_bytes;
  return total;
}

std::size_t Retention::full_position_bytes() const {
  const auto full = std::ranges::find(groups_, 0, &Group::window);
  return full == groups_.end() ? 0 : full->position_bytes;
}

std::size_t Retention::lag_bytes(int length, int lag) const {
  std::size_t total = 0;
  for (const Group& group : groups_) {
    total += group.position_bytes * std::min(first_kept(group.window, length), lag);
  }
  return total;
}

std::vector<KvSlab> Retention::outline(int layer, Range tokens, Positions stops) const {
  if (stops.empty() || *stops.rbegin() < tokens.end) stops.insert(tokens.end);
  const auto [width, state_size, group, position_bytes] = layers_[layer];
  std::vector<KvSlab> slabs;
  int at = tokens.begin;
  const auto add = [&](int end, KvSlab slab) {
    if (end <= at) return;
    slab.layer = layer;
    slab.tokens = {at, end};
    slabs.push_back(std::move(slab));
    at = end;
  };
  if (state_size > 0) {
    for (const int stop : stops) {
      if (stop <= tokens.end) add(stop, {.type = DType::kF32, .state_size = state_size});
    }
  } else if (width > 0) {
    for (const Range kept : kept_ranges(window(layer), stops)) {
      const Range rows = overlap_of(kept, tokens);
      if (rows.empty()) continue;
      add(rows.begin, {});
      add(rows.end, {.width = width});
    }
  }
  add(tokens.end, {});
  return slabs;
}

bool Retention::fits(const KvSlab& slab) const {
  if (slab.layer < 0 || slab.layer >= std::ssize(layers_)) return false;
  const Layer& layer = layers_[slab.layer];
  if (slab.is_blank()) return layer.width == 0 || window(slab.layer) > 0;
  return slab.width == layer.width && slab.state_size == layer.state_size && slab.data &&
         (slab.state_size == 0 || slab.type == DType::kF32);
}

bool Retention::suffices(const KvSlab& slab, const Positions& stops) const {
  const Layer& layer = layers_[slab.layer];
  const auto next = stops.upper_bound(slab.tokens.begin);
  if (next == stops.end()) return true;
  if (layer.state_size > 0) return *next >= slab.tokens.end + (slab.is_blank() ? 1 : 0);
  return slab.width == layer.width || first_kept(window(slab.layer), *next) >= slab.tokens.end;
}

}  // namespace pd

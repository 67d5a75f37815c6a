#include "backends/cpu/kv_layout.h"

#include <algorithm>
#include <array>

namespace pd::cpu {
namespace {

std::uint16_t* page_of(const KvPages::Table& pages, int position) {
  return reinterpret_cast<std::uint16_t*>(pages[position / kPageTokens].get());
}

bool is_finite(std::uint16_t half) { return (half & 0x7C00) != 0x7C00; }

}  // namespace

KvLayout::KvLayout(const ModelSpec& spec)
    : retention_(spec), layers_(spec.layer_count()), page_bytes_(retention_.groups().size()) {
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
    if (attention && attention->kv_from) {
      layers_[layer] = layers_[*attention->kv_from];
    } else if (const int width = spec.kv_width(layer); width > 0) {
      std::size_t& bytes = page_bytes_[retention_.layers()[layer].group];
      const std::size_t offset = bytes / sizeof(std::uint16_t);
      layers_[layer] =
          attention ? Layer{offset, attention->kv_heads, attention->head_dim, attention->head_dim}
                    : Layer{offset, 1, 0, 2 * width};
      bytes = keys_offset(layer, layers_[layer].kv_heads) * sizeof(std::uint16_t);
    }
  }
}

bool KvLayout::store(const KvPages::Table& pages, int layer, int position, const void* key,
                     const void* value, DType type) const {
  const auto [offset, kv_heads, head_dim, value_dim] = layers_[layer];
  std::uint16_t* page = page_of(pages, position);
  const int slot = position % kPageTokens;
  if (head_dim == 0) {
    std::uint16_t* row = page + offset + slot * value_stride(layer);
    convert(key, type, row, DType::kF16, value_dim / 2);
    convert(value, type, row + value_dim / 2, DType::kF16, value_dim / 2);
    return std::all_of(row, row + value_dim, is_finite);
  }
  bool finite = true;
  std::array<std::uint16_t, ModelSpec::kMaxHeadDim> halves;
  for (int head = 0; head < kv_heads; ++head) {
    const std::size_t from = head * head_dim * size_of(type);
    std::uint16_t* keys = page + keys_offset(layer, head) + slot;
    std::uint16_t* values = page + values_offset(layer, head) + slot * value_stride(layer);
    convert(static_cast<const std::byte*>(key) + from, type, halves.data(), DType::kF16, head_dim);
    convert(static_cast<const std::byte*>(value) + from, type, values, DType::kF16, head_dim);
    for (int i = 0; i < head_dim; ++i) {
      keys[i * kPageTokens] = halves[i];
      finite &= is_finite(halves[i]) && is_finite(values[i]);
    }
  }
  return finite;
}

KvSlab KvLayout::load(const KvPages::Table& pages, int layer, Range tokens) const {
  const auto [offset, kv_heads, head_dim, value_dim] = layers_[layer];
  const int width = kv_heads * (head_dim + value_dim) / 2;
  KvSlab slab = KvSlab::allocate(layer, tokens, DType::kF16, width);
  for (int position = tokens.begin; position < tokens.end; ++position) {
    const std::uint16_t* page = page_of(pages, position);
    const int slot = position % kPageTokens;
    auto* key = reinterpret_cast<std::uint16_t*>(slab.key(position));
    auto* value = reinterpret_cast<std::uint16_t*>(slab.value(position));
    if (head_dim == 0) {
      const std::uint16_t* row = page + offset + slot * value_stride(layer);
      std::copy_n(row, width, key);
      std::copy_n(row + width, width, value);
      continue;
    }
    for (int head = 0; head < kv_heads; ++head) {
      const std::uint16_t* keys = page + keys_offset(layer, head) + slot;
      for (int i = 0; i < head_dim; ++i) *key++ = keys[i * kPageTokens];
      value = std::copy_n(page + values_offset(layer, head) + slot * value_stride(layer), head_dim,
                          value);
    }
  }
  return slab;
}

}  // namespace pd::cpu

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
      const int kv_heads = attention ? attention->kv_heads : 1;
      std::size_t& bytes = page_bytes_[retention_.layers()[layer].group];
      layers_[layer] = {bytes / sizeof(std::uint16_t), kv_heads, width / kv_heads};
      bytes = keys_offset(layer, kv_heads) * sizeof(std::uint16_t);
    }
  }
}

bool KvLayout::store(const KvPages::Table& pages, int layer, int position, const void* key,
                     const void* value, DType type) const {
  const auto [offset, kv_heads, head_dim] = layers_[layer];
  std::uint16_t* page = page_of(pages, position);
  const int slot = position % kPageTokens;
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
  const auto [offset, kv_heads, head_dim] = layers_[layer];
  KvSlab slab = KvSlab::allocate(layer, tokens, DType::kF16, kv_heads * head_dim);
  for (int position = tokens.begin; position < tokens.end; ++position) {
    const std::uint16_t* page = page_of(pages, position);
    const int slot = position % kPageTokens;
    auto* key = reinterpret_cast<std::uint16_t*>(slab.key(position));
    auto* value = reinterpret_cast<std::uint16_t*>(slab.value(position));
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

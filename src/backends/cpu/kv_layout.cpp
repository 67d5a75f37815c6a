#include "backends/cpu/kv_layout.h"

#include <algorithm>
#include <array>

namespace pd::cpu {
namespace {

std::uint16_t* page_of(const KvPages::Table& pages, int position) {
  return reinterpret_cast<std::uint16_t*>(pages[position / kPageTokens].get());
}

bool all_finite(const std::uint16_t* halves, int count) {
  bool finite = true;
  for (int i = 0; i < count; ++i) finite &= (halves[i] & 0x7C00) != 0x7C00;
  return finite;
}

using Halves = std::array<std::uint16_t, ModelSpec::kMaxHeadDim>;

struct CodedKey {
  std::array<std::int8_t, ModelSpec::kMaxHeadDim> codes;
  std::array<std::uint8_t, q8::blocks_in(ModelSpec::kMaxHeadDim)> scales;
};

// To and from one position's column of a page's keys.
template <class T>
void scatter(const T* from, int count, T* column) {
  for (int i = 0; i < count; ++i) column[i * kPageTokens] = from[i];
}

template <class T>
void gather(const T* column, int count, T* to) {
  for (int i = 0; i < count; ++i) to[i] = column[i * kPageTokens];
}

}  // namespace

KvLayout::KvLayout(const ModelSpec& spec)
    : coded_(spec.kv_type == KvType::kQ8),
      retention_(spec),
      layers_(spec.layer_count()),
      page_bytes_(retention_.groups().size()) {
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

bool KvLayout::put_key(std::uint16_t* keys, int slot, int dim, const std::uint16_t* halves) const {
  if (!coded_) {
    scatter(halves, dim, keys + slot);
    return all_finite(halves, dim);
  }
  CodedKey key;
  const bool finite = q8::encode(halves, dim, key.codes.data(), key.scales.data());
  scatter(key.codes.data(), dim, reinterpret_cast<std::int8_t*>(keys) + slot);
  scatter(key.scales.data(), q8::blocks_in(dim),
          reinterpret_cast<std::uint8_t*>(keys) + kPageTokens * dim + slot);
  return finite;
}

void KvLayout::get_key(const std::uint16_t* keys, int slot, int dim, std::uint16_t* halves) const {
  if (!coded_) return gather(keys + slot, dim, halves);
  CodedKey key;
  gather(reinterpret_cast<const std::int8_t*>(keys) + slot, dim, key.codes.data());
  gather(reinterpret_cast<const std::uint8_t*>(keys) + kPageTokens * dim + slot, q8::blocks_in(dim),
         key.scales.data());
  q8::decode(key.codes.data(), key.scales.data(), dim, halves);
}

bool KvLayout::put_value(std::uint16_t* values, int slot, int layer,
                         const std::uint16_t* halves) const {
  const int dim = layers_[layer].value_dim;
  const int stride = value_stride(layer);
  if (!coded_) {
    std::copy_n(halves, dim, values + slot * stride);
    return all_finite(halves, dim);
  }
  auto* scales = reinterpret_cast<std::uint8_t*>(values) + kPageTokens * stride;
  return q8::encode(halves, dim, reinterpret_cast<std::int8_t*>(values) + slot * stride,
                    scales + slot * q8::blocks_in(stride));
}

void KvLayout::get_value(const std::uint16_t* values, int slot, int layer,
                         std::uint16_t* halves) const {
  const int dim = layers_[layer].value_dim;
  const int stride = value_stride(layer);
  if (!coded_) {
    std::copy_n(values + slot * stride, dim, halves);
    return;
  }
  const auto* scales = reinterpret_cast<const std::uint8_t*>(values) + kPageTokens * stride;
  q8::decode(reinterpret_cast<const std::int8_t*>(values) + slot * stride,
             scales + slot * q8::blocks_in(stride), dim, halves);
}

bool KvLayout::store(const KvPages::Table& pages, int layer, int position, const void* key,
                     const void* value, DType type) const {
  const auto [offset, kv_heads, head_dim, value_dim] = layers_[layer];
  std::uint16_t* page = page_of(pages, position);
  const int slot = position % kPageTokens;
  Halves halves;
  if (head_dim == 0) {
    convert(key, type, halves.data(), DType::kF16, value_dim / 2);
    convert(value, type, halves.data() + value_dim / 2, DType::kF16, value_dim / 2);
    return put_value(page + offset, slot, layer, halves.data());
  }
  bool finite = true;
  for (int head = 0; head < kv_heads; ++head) {
    const std::size_t from = head * head_dim * size_of(type);
    convert(static_cast<const std::byte*>(key) + from, type, halves.data(), DType::kF16, head_dim);
    finite &= put_key(page + keys_offset(layer, head), slot, head_dim, halves.data());
    convert(static_cast<const std::byte*>(value) + from, type, halves.data(), DType::kF16,
            head_dim);
    finite &= put_value(page + values_offset(layer, head), slot, layer, halves.data());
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
      Halves row;
      get_value(page + offset, slot, layer, row.data());
      std::copy_n(row.data(), width, key);
      std::copy_n(row.data() + width, width, value);
      continue;
    }
    for (int head = 0; head < kv_heads; ++head) {
      get_key(page + keys_offset(layer, head), slot, head_dim, key + head * head_dim);
      get_value(page + values_offset(layer, head), slot, layer, value + head * head_dim);
    }
  }
  return slab;
}

}  // namespace pd::cpu

#pragma once

#include <cstddef>
#include <cstdint>

#include "device/kv_pages.h"
#include "device/kv_slab.h"
#include "model/spec.h"

namespace pd::cpu {

// A page is [layer][kv_head] blocks of f16. A block has its keys as [head_dim][kPageTokens], so
// that a vector holds one number of many keys, then its values as [kPageTokens][value_stride].
class KvLayout {
 public:
  explicit KvLayout(const ModelSpec& spec)
      : layers_(spec.layer_count()),
        kv_heads_(spec.attention(0).kv_heads),
        head_dim_(spec.attention(0).head_dim) {}

  // Whole tiles of the widest vectors.
  int value_stride() const { return round_up(head_dim_, 32); }
  std::size_t page_bytes() const { return keys_offset(layers_, 0) * sizeof(std::uint16_t); }

  // Both count f16 numbers from the start of a page.
  std::size_t keys_offset(int layer, int kv_head) const {
    return (static_cast<std::size_t>(layer) * kv_heads_ + kv_head) * kPageTokens *
           (head_dim_ + value_stride());
  }
  std::size_t values_offset(int layer, int kv_head) const {
    return keys_offset(layer, kv_head) + kPageTokens * head_dim_;
  }

  // Stores one position's key and value, each [kv_head][head_dim] of `type`. Returns false if a
  // number is not finite in f16.
  bool store(const KvPages::Table& pages, int layer, int position, const void* key,
             const void* value, DType type) const;

  KvSlab load(const KvPages::Table& pages, int layer, Range tokens) const;

 private:
  int layers_;
  int kv_heads_;
  int head_dim_;
};

}  // namespace pd::cpu

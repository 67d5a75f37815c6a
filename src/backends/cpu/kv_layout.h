#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/kv_pages.h"
#include "device/kv_q8.h"
#include "device/kv_slab.h"
#include "model/spec.h"

namespace pd::cpu {

// A page is [layer of its group][kv_head] blocks of f16. A block has its keys as
// [head_dim][kPageTokens], so that a vector holds one number of many keys, then its values as
// [kPageTokens][value_stride]. Each layer has its own sizes. One that reads another's KV takes no
// room, and has its offsets. A latent row is a key and a value in one, so it is kept once, as the
// value of a head without keys. To store and load, its halves are the key and the value.
//
// In q8 those are codes. The keys' scales follow them as [blocks][kPageTokens], and the values' as
// [kPageTokens][blocks].
class KvLayout {
 public:
  explicit KvLayout(const ModelSpec& spec);

  bool is_coded() const { return coded_; }
  // Whole tiles of the widest vectors.
  int value_stride(int layer) const { return round_up(layers_[layer].value_dim, 32); }
  const std::vector<std::size_t>& page_bytes() const { return page_bytes_; }  // [groups]
  const KvPages::Table& table(const KvPages::Sequence& sequence, int layer) const {
    return sequence.tables[retention_.layers()[layer].group];
  }

  // Both count pairs of bytes from the start of a page.
  std::size_t keys_offset(int layer, int kv_head) const {
    const std::size_t block = room_for(layers_[layer].key_dim) + room_for(value_stride(layer));
    return layers_[layer].offset + kv_head * block;
  }
  std::size_t values_offset(int layer, int kv_head) const {
    return keys_offset(layer, kv_head) + room_for(layers_[layer].key_dim);
  }

  // Stores one position's key and value, each [kv_head][head_dim] of `type`. Returns false if a
  // number is not finite in f16.
  bool store(const KvPages::Table& pages, int layer, int position, const void* key,
             const void* value, DType type) const;

  KvSlab load(const KvPages::Table& pages, int layer, Range tokens) const;

 private:
  struct Layer {
    std::size_t offset = 0;
    int kv_heads = 0;
    int key_dim = 0;  // 0 for latent rows
    int value_dim = 0;
  };

  std::size_t room_for(int dim) const {
    return coded_ ? kPageTokens / 2 * q8::bytes_for(dim) : kPageTokens * dim;
  }
  // One position of one head in a page, from or into f16. The first says whether all is finite.
  bool put_key(std::uint16_t* keys, int slot, int dim, const std::uint16_t* halves) const;
  void get_key(const std::uint16_t* keys, int slot, int dim, std::uint16_t* halves) const;
  bool put_value(std::uint16_t* values, int slot, int layer, const std::uint16_t* halves) const;
  void get_value(const std::uint16_t* values, int slot, int layer, std::uint16_t* halves) const;

  bool coded_;
  Retention retention_;
  std::vector<Layer> layers_;
  std::vector<std::size_t> page_bytes_;
};

}  // namespace pd::cpu

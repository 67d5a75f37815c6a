#pragma once

#include <vector>

#include "backends/cuda/kernels/batch.h"
#include "model/spec.h"

namespace pd::cuda {

// Where each layer's KV is in a page. A layer that reads another's has that one's place.
class KvLayout {
 public:
  struct Part {
    Heads heads;
    std::size_t offset = 0;  // in numbers
  };

  explicit KvLayout(const ModelSpec& spec) {
    for (int layer = 0; layer < spec.layer_count(); ++layer) {
      const AttentionSpec& attention = spec.attention(layer);
      const Heads heads = {attention.heads, attention.kv_heads, attention.head_dim};
      parts_.push_back({heads, attention.kv_from ? parts_[*attention.kv_from].offset : numbers_});
      if (!attention.kv_from) numbers_ += heads.keys_offset(heads.kv_heads);
    }
  }

  const std::vector<Part>& parts() const { return parts_; }  // [layers]
  std::size_t page_bytes() const { return numbers_ * size_of(DType::kF16); }

 private:
  std::vector<Part> parts_;
  std::size_t numbers_ = 0;
};

}  // namespace pd::cuda

#pragma once

#include <vector>

#include "backends/cuda/kernels/batch.h"
#include "model/spec.h"

namespace pd::cuda {

// Where each layer's KV is in its group's pages. A layer that reads another's has that one's place.
class KvLayout {
 public:
  struct Part {
    Heads heads;  // all 0 without attention; for a latent row, `dim` is its size
    KvPlace place;
    bool latent = false;
  };

  explicit KvLayout(const ModelSpec& spec);

  const std::vector<Part>& parts() const { return parts_; }                   // [layers]
  const std::vector<std::size_t>& page_bytes() const { return page_bytes_; }  // [groups]

 private:
  std::vector<Part> parts_;
  std::vector<std::size_t> page_bytes_;
};

}  // namespace pd::cuda

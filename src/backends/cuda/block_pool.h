#pragma once

#include <map>
#include <set>
#include <vector>

#include "backends/cuda/resources.h"
#include "device/kv_pages.h"

namespace pd::cuda {

// Blocks of device memory in a few sizes, taken from the driver a chunk at a time as they are
// needed. A freed block may be reused at once, because all that writes to one is queued on
// `stream`.
class BlockPool : public KvMemory {
 public:
  static constexpr std::size_t kChunkBytes = std::size_t{128} << 20;

  // It begins with a chunk of each of `sizes`, so that the first request does not wait for one.
  BlockPool(int device, cudaStream_t stream, const std::vector<std::size_t>& sizes,
            MemoryLimit limit = {}, std::size_t chunk_bytes = kChunkBytes);

  std::byte* allocate(std::size_t bytes) override;
  void free(std::byte* block, std::size_t bytes) override;
  void copy(const std::byte* from, std::byte* to, std::size_t bytes) override;
  void zero(std::byte* block, std::size_t bytes) override;

 private:
  struct Chunk {
    DeviceArray<> memory;
    std::size_t block_bytes = 0;
    std::size_t blocks = 0;
    std::vector<std::byte*> idle;
  };

  bool grow(std::size_t bytes, std::size_t blocks);
  bool grow(std::size_t bytes);
  void drop_empty_chunks();

  int device_;
  cudaStream_t stream_;
  MemoryLimit limit_;
  std::size_t chunk_bytes_;
  std::map<std::byte*, Chunk> chunks_;
  // By the size of their blocks. The first is used first, so that the last may fall empty.
  std::map<std::size_t, std::set<std::byte*>> with_room_;
};

}  // namespace pd::cuda

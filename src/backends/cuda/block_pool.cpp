#include "backends/cuda/block_pool.h"

#include <algorithm>

namespace pd::cuda {

BlockPool::BlockPool(int device, cudaStream_t stream, const std::vector<std::size_t>& sizes,
                     MemoryLimit limit, std::size_t chunk_bytes)
    : device_(device), stream_(stream), limit_(limit), chunk_bytes_(chunk_bytes) {
  for (const std::size_t bytes : sizes) grow(bytes);
}

bool BlockPool::grow(std::size_t bytes, std::size_t blocks) {
  check(cudaSetDevice(device_));
  if (limit_ && blocks * bytes > free_memory(limit_)) return false;
  auto* first = static_cast<std::byte*>(try_allocate(blocks * bytes));
  if (!first) return false;
  Chunk& chunk = chunks_[first] = {DeviceArray<>(first), bytes, blocks};
  while (blocks-- > 0) chunk.idle.push_back(first + blocks * bytes);
  with_room_[bytes].insert(first);
  return true;
}

bool BlockPool::grow(std::size_t bytes) {
  constexpr std::size_t kMostBlocks = 4096;
  return grow(bytes, std::min(ceil_div(chunk_bytes_, bytes), kMostBlocks));
}

// cudaFree waits for the steps that may still read one.
void BlockPool::drop_empty_chunks() {
  std::erase_if(chunks_, [&](const auto& entry) {
    const auto& [first, chunk] = entry;
    return chunk.idle.size() == chunk.blocks && with_room_[chunk.block_bytes].erase(first) > 0;
  });
}

std::byte* BlockPool::allocate(std::size_t bytes) {
  std::set<std::byte*>& open = with_room_[bytes];
  if (open.empty() && !grow(bytes)) {
    drop_empty_chunks();
    if (!grow(bytes) && !grow(bytes, 1)) return nullptr;
  }
  std::vector<std::byte*>& idle = chunks_.at(*open.begin()).idle;
  std::byte* block = idle.back();
  idle.pop_back();
  if (idle.empty()) open.erase(open.begin());
  return block;
}

void BlockPool::free(std::byte* block, std::size_t bytes) {
  auto& [first, chunk] = *std::prev(chunks_.upper_bound(block));
  chunk.idle.push_back(block);
  with_room_[bytes].insert(first);
}

void BlockPool::copy(const std::byte* from, std::byte* to, std::size_t bytes) {
  check(cudaSetDevice(device_));
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_));
}

void BlockPool::zero(std::byte* block, std::size_t bytes) {
  check(cudaSetDevice(device_));
  check(cudaMemsetAsync(block, 0, bytes, stream_));
}

}  // namespace pd::cuda

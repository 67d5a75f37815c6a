#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>

// Owners of CUDA's resources. Whatever makes one throws Error, and uses the thread's current
// device.
namespace pd::cuda {

void check(cudaError_t status);

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using Pinned = Owned<std::byte*, cudaFreeHost>;

// These two count what the process holds on each card. The first gives null if there is no more.
void* try_allocate(std::size_t bytes);
void release(void* memory);
template <class T = std::byte>
using DeviceArray = Owned<T*, release>;

// Host memory that kernels can address, or null.
Pinned try_pin(std::size_t bytes);

Stream make_stream();
// An event for all the work now on `stream`.
Event record(cudaStream_t stream);
bool has_happened(const Event& event);
// Records the work that `enqueue` puts on `stream`, without running it.
Graph capture(cudaStream_t stream, const std::function<void()>& enqueue);

// Lets a kernel's blocks have all the shared memory that the card allows.
void allow_all_shared(const void* kernel);

// Until all the work now on `stream` is done, without keeping a core busy.
void sleep_until_idle(cudaStream_t stream);

// Whether the GPU has no memory but the host's.
bool is_integrated();

// What can still be allocated, if the process is to hold no more than `limit` of the card, as the
// driver reports it.
using MemoryLimit = std::optional<std::size_t>;
std::size_t free_memory(MemoryLimit limit = {});

// Zeroed before it returns.
void* allocate_zeros(std::size_t bytes);
template <class T = std::byte>
DeviceArray<T> device_zeros(std::size_t count) {
  return DeviceArray<T>(static_cast<T*>(allocate_zeros(count * sizeof(T))));
}

// Memory that comes and goes in a stream's order, so that neither waits for the device.
struct FreeOnStream {
  cudaStream_t stream = nullptr;
  void operator()(std::byte* memory) const { cudaFreeAsync(memory, stream); }
};
using StreamMemory = std::unique_ptr<std::byte, FreeOnStream>;
StreamMemory allocate_on(cudaStream_t stream, std::size_t bytes);

// Host memory that kernels can address. Pinning is slow, so buffers are reused; they may be
// dropped on any thread, and may outlive the runner that asked for them.
class PinnedPool : public std::enable_shared_from_this<PinnedPool> {
 public:
  std::shared_ptr<std::byte> take(std::size_t bytes);

 private:
  std::mutex mutex_;
  std::multimap<std::size_t, Pinned> idle_;  // by size
  std::size_t idle_bytes_ = 0;
};

}  // namespace pd::cuda

#include "backends/cuda/resources.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/error.h"
#include "base/system.h"
#include "base/types.h"

namespace pd::cuda {
namespace {

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

// What the process holds. The driver's own figure would count other programs too.
struct Ledger {
  std::mutex mutex;
  std::map<void*, std::pair<int, std::size_t>> blocks;  // each one's card and size
  std::map<int, std::size_t> allocated;                 // by card
  std::map<int, std::size_t> contexts;                  // likewise

  static Ledger& get() {
    static auto& ledger = *new Ledger;
    return ledger;
  }
};

// A context keeps a stack for every thread that can run at once, and ours is among what is `used`.
std::size_t held_on(int device, std::size_t used) {
  int sms = 0;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
  const std::size_t most = (std::size_t{128} + std::size_t{4} * sms) << 20;
  Ledger& ledger = Ledger::get();
  const std::lock_guard lock(ledger.mutex);
  return ledger.contexts.try_emplace(device, std::min(used, most)).first->second +
         ledger.allocated[device];
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (status == cudaErrorMemoryAllocation) {
    fail(
        "the GPU is out of memory; close other programs that use it, or use a smaller model or "
        "--device cpu");
  }
  fail("CUDA failed: {}; try again, or use --device cpu", cudaGetErrorString(status));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Event record(cudaStream_t stream) {
  cudaEvent_t handle = nullptr;
  check(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming));
  Event event(handle);
  check(cudaEventRecord(handle, stream));
  return event;
}

bool has_happened(const Event& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status == cudaErrorNotReady) return false;
  check(status);
  return true;
}

Graph capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  const auto end_capture = [&] {
    cudaGraph_t handle = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &handle);
    graph.reset(handle);
    return status;
  };
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  try {
    enqueue();
  } catch (...) {
    end_capture();
    throw;
  }
  check(end_capture());
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph.get(), 0));
  return Graph(ready);
}

void allow_all_shared(const void* kernel) {
  const int device = current_device();
  thread_local std::set<std::pair<int, const void*>> done;
  if (done.contains({device, kernel})) return;
  int most = 0;
  cudaFuncAttributes declared = {};
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncGetAttributes(&declared, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most - static_cast<int>(declared.sharedSizeBytes)));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared));
  done.emplace(device, kernel);
}

void sleep_until_idle(cudaStream_t stream) {
  cudaEvent_t handle = nullptr;
  check(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming | cudaEventBlockingSync));
  const Event event(handle);
  check(cudaEventRecord(handle, stream));
  check(cudaEventSynchronize(handle));
}

bool is_integrated() {
  int integrated = 0;
  check(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, current_device()));
  return integrated != 0;
}

std::size_t free_memory(MemoryLimit limit) {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  const std::size_t held = held_on(current_device(), total - free);
  // Where the GPU shares the host's memory, the driver does not count cached files as free.
  if (is_integrated()) free = available_memory();
  return limit ? std::min(free, *limit - std::min(*limit, held)) : free;
}

void* try_allocate(std::size_t bytes) {
  constexpr std::size_t kPage = std::size_t{2} << 20;  // smaller blocks share one
  const int device = current_device();
  void* memory = nullptr;
  if (cudaMalloc(&memory, bytes) != cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  const std::size_t taken = bytes > kPage / 2 ? round_up(bytes, kPage) : bytes;
  Ledger& ledger = Ledger::get();
  const std::lock_guard lock(ledger.mutex);
  ledger.blocks[memory] = {device, taken};
  ledger.allocated[device] += taken;
  return memory;
}

void release(void* memory) {
  Ledger& ledger = Ledger::get();
  {
    const std::lock_guard lock(ledger.mutex);
    if (const auto block = ledger.blocks.extract(memory))
      ledger.allocated[block.mapped().first] -= block.mapped().second;
  }
  cudaFree(memory);
}

Pinned try_pin(std::size_t bytes) {
  void* memory = nullptr;
  if (cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped) != cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  return Pinned(static_cast<std::byte*>(memory));
}

void* allocate_zeros(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  DeviceArray<void> owned(try_allocate(bytes));
  if (!owned) check(cudaErrorMemoryAllocation);
  check(cudaMemsetAsync(owned.get(), 0, bytes, cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
  return owned.release();
}

StreamMemory allocate_on(cudaStream_t stream, std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, stream));
  return {static_cast<std::byte*>(memory), {stream}};
}

std::shared_ptr<std::byte> PinnedPool::take(std::size_t bytes) {
  constexpr std::size_t kMaxIdleBytes = std::size_t{1} << 30;
  const std::size_t size = std::bit_ceil(std::max<std::size_t>(bytes, 4096));
  void* memory = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (auto idle = idle_.extract(size)) {
      memory = idle.mapped().release();
      idle_bytes_ -= size;
    }
  }
  if (!memory) check(cudaHostAlloc(&memory, size, cudaHostAllocPortable | cudaHostAllocMapped));
  return {static_cast<std::byte*>(memory), [pool = shared_from_this(), size](std::byte* unused) {
            Pinned pinned(unused);
            const std::lock_guard lock(pool->mutex_);
            if (pool->idle_bytes_ + size > kMaxIdleBytes) return;
            pool->idle_bytes_ += size;
            pool->idle_.emplace(size, std::move(pinned));
          }};
}

}  // namespace pd::cuda

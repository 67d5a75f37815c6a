#include "backends/cuda/resources.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/error.h"
#include "base/system.h"

namespace pd::cuda {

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
  int device = 0;
  check(cudaGetDevice(&device));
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

std::size_t free_memory() {
  int device = 0;
  int integrated = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, device));
  // Where the GPU shares the host's memory, the driver does not count cached files as free.
  if (integrated != 0) return available_memory();
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return free;
}

void* allocate_zeros(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  Owned<void*, cudaFree> owned(memory);
  check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread));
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

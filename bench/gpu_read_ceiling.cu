// Prints how fast the GPU can read its memory, in GB/s: the median for the best of a few grids.

#include <algorithm>
#include <cstdio>
#include <exception>
#include <vector>

#include "backends/cuda/resources.h"

namespace pd::cuda {
namespace {

constexpr std::size_t kWords = (std::size_t{2} << 30) / sizeof(uint4);  // far beyond any cache
constexpr int kThreads = 512;
constexpr int kInFlight = 8;
constexpr int kChunk = kThreads * kInFlight;

__global__ void fill(uint4* words) {
  const unsigned i = blockIdx.x * kThreads + threadIdx.x;
  words[i] = {i * 0x9E3779B1, i * 0x85EBCA77, i * 0xC2B2AE3D, i * 0x27D4EB2F};
}

__global__ void __launch_bounds__(kThreads, 2) read_all(const uint4* words, unsigned* result) {
  unsigned mixed = 0;
  for (std::size_t chunk = blockIdx.x; chunk < kWords / kChunk; chunk += gridDim.x) {
    uint4 read[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      read[i] = __ldcg(words + chunk * kChunk + i * kThreads + threadIdx.x);
#pragma unroll
    for (const uint4& word : read) mixed += word.x ^ word.y ^ word.z ^ word.w;
  }
  if (mixed == 1) *result = mixed;  // so that the loads are needed
}

Event timed_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return Event(event);
}

double read_ceiling() {
  const auto words = device_zeros<uint4>(kWords);
  const auto result = device_zeros<unsigned>(1);
  fill<<<kWords / kThreads, kThreads>>>(words.get());
  int multiprocessors = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  const Event begin = timed_event();
  const Event end = timed_event();

  double best = 0;
  for (const int blocks : {2 * multiprocessors, 16 * multiprocessors, int{kWords / kChunk}}) {
    std::vector<float> times(31);
    for (float& milliseconds : times) {
      check(cudaEventRecord(begin.get()));
      read_all<<<blocks, kThreads>>>(words.get(), result.get());
      check(cudaGetLastError());
      check(cudaEventRecord(end.get()));
      check(cudaEventSynchronize(end.get()));
      check(cudaEventElapsedTime(&milliseconds, begin.get(), end.get()));
    }
    std::sort(times.begin(), times.end());
    best = std::max(best, kWords * sizeof(uint4) / 1e6 / times[times.size() / 2]);
  }
  return best;
}

}  // namespace
}  // namespace pd::cuda

int main() {
  try {
    std::printf("%.0f\n", pd::cuda::read_ceiling());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

// cpu_ceilings THREADS: prints, as JSON, the most that so many threads can read from memory and
// compute here. Compile it for this very processor: c++ -std=c++20 -O2 -march=native -pthread

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#if defined(__AMX_INT8__) && defined(__linux__)
#include "../src/backends/cpu/amx/tiles.h"
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = std::int32_t __attribute__((vector_size(kVectorBytes)));

constexpr int kChains = 12;  // independent sums: enough to hide any latency
constexpr int kSteps = 10'000'000;

template <class Vector>
void keep(Vector& value) {
#ifdef __aarch64__
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+x"(value));
#endif
}

// The median of several runs, in 1e9 units a second.
template <class Body>
double median_rate(int threads, double units_each, const Body& body) {
  std::array<double, 5> rates = {};
  for (double& rate : rates) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    pool.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(body, thread);
    for (std::thread& thread : pool) thread.join();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    rate = threads * units_each / time.count() / 1e9;
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

// `kLocality` is the prefetch's: 3 for the first cache, 2 for the second.
template <int kStreams, int kLocality>
double read_rate(int threads, const char* memory, std::size_t bytes) {
  // Not a power of two apart, or the streams would fight for the same cache sets.
  const std::size_t part = bytes / threads / kStreams / 4096 * 4096 - 4096 - 320;
  return median_rate(threads, static_cast<double>(part * kStreams), [=](int thread) {
    const char* first = memory + thread * part * kStreams;
    Ints sum = {};
    for (std::size_t at = 0; at < part; at += 64) {
#pragma GCC unroll 16
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(first + stream * part + at + 1024, 0, kLocality);
        sum ^= *reinterpret_cast<const Ints*>(first + stream * part + at);
      }
    }
    keep(sum);
  });
}

template <class Vector, class Step>
double arithmetic_rate(int threads, int operations, const Step& step) {
  return median_rate(threads, 1.0 * operations * kChains * kSteps, [&](int /*thread*/) {
    std::array<Vector, kChains> sums = {};
    Vector factor = {};
    keep(factor);
    for (int i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        step(sum, factor);
        keep(sum);
      }
    }
  });
}

void add_byte_products([[maybe_unused]] Ints& sum, [[maybe_unused]] Ints bytes) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(bytes));
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(bytes));
#elif defined(__AVX2__)
  Ints pairs = {};
  asm volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(bytes));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(bytes));
#else
  std::fputs("this needs AVX2 or Arm's dot product, and -march=native\n", stderr);
  std::_Exit(1);
#endif
}

// Of bf16 on the matrix unit, or 0 without one. It takes bytes at twice this rate.
double matrix_rate([[maybe_unused]] int threads) {
#if defined(__AMX_INT8__) && defined(__linux__)
  if (!pd::cpu::enable_amx()) return 0;
  return median_rate(threads, 2.0 * 16 * 16 * 32 * kSteps, [](int /*thread*/) {
    const pd::cpu::AmxTiles tiles(64);
    for (int i = 0; i < kSteps; i += 4) {
      tiles.add_bf16<0, 4, 6>();
      tiles.add_bf16<1, 4, 7>();
      tiles.add_bf16<2, 5, 6>();
      tiles.add_bf16<3, 5, 7>();
    }
  });
#else
  return 0;
#endif
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : 0;
  constexpr std::size_t kBytes = std::size_t{2} << 30;
  const std::unique_ptr<char, void (*)(void*)> memory(
      static_cast<char*>(std::aligned_alloc(2 << 20, kBytes)), std::free);
  if (threads < 1 || !memory) {
    std::fputs("usage: cpu_ceilings THREADS, with 2 GiB of memory free\n", stderr);
    return 2;
  }
#ifdef MADV_HUGEPAGE
  ::madvise(memory.get(), kBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory.get(), 1, kBytes);
  double read = 0;
  for (const auto rate : {read_rate<1, 2>, read_rate<1, 3>, read_rate<4, 2>, read_rate<4, 3>,
                          read_rate<8, 2>, read_rate<8, 3>, read_rate<16, 2>}) {
    read = std::max(read, rate(threads, memory.get(), kBytes));
  }
  const double floats = arithmetic_rate<Floats>(
      threads, kVectorBytes / 2, [](Floats& sum, Floats factor) { sum += sum * factor; });
  const double bytes = arithmetic_rate<Ints>(
      threads, kVectorBytes * 2, [](Ints& sum, Ints factor) { add_byte_products(sum, factor); });
  const double matrix = matrix_rate(threads);
  std::printf("{\"read_gb_s\": %.1f, \"float_gop_s\": %.1f, \"int8_gop_s\": %.1f}\n", read,
              std::max(floats, matrix), std::max(bytes, 2 * matrix));
}

#pragma once

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdint>

// Intel's matrix unit, on Linux: eight tile registers, each up to 16 rows of 64 bytes. This is
// assembly because GCC 12's intrinsics do not tell the optimiser which memory they touch.
namespace pd::cpu {

inline constexpr int kAmxRows = 16;

// Whether the processor has the unit, and the system lets this process use it.
inline bool enable_amx() {
  constexpr unsigned kBf16TilesInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  std::array<unsigned, 4> flags = {};
  auto& [eax, ebx, ecx, edx] = flags;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return (edx & kBf16TilesInt8) == kBf16TilesInt8 &&
         ::syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Holds the calling thread's tiles, for products c[16][columns] += a[16][depth] *
// b[depth][columns]. Tiles 0 to 3 are for c, 4 and 5 for a, and 6 and 7 for b. A row of b has, for
// each of up to 16 columns, the four bytes that meet four consecutive ones of a.
class AmxTiles {
 public:
  explicit AmxTiles(int depth_bytes, int columns = 16) {
    struct alignas(64) {
      std::array<std::uint8_t, 16> palette = {1};
      std::array<std::uint16_t, 16> row_bytes = {};
      std::array<std::uint8_t, 16> rows = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = tile == 4 || tile == 5 ? depth_bytes : 4 * columns;
      shapes.rows[tile] = tile < 6 ? kAmxRows : depth_bytes / 4;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~AmxTiles() { asm volatile("tilerelease"); }
  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;

  template <int kTile>
  void zero() const {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  // Strides count bytes.
  template <int kTile>
  void load(const void* from, std::size_t stride) const {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  void store(void* to, std::size_t stride) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }

  // c = a * b, for signed and unsigned bytes, in 32-bit integers.
  template <int kC, int kA, int kB>
  void multiply_bytes() const {
    zero<kC>();
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
  }

  // c += a * b, in fp32.
  template <int kC, int kA, int kB>
  void add_bf16() const {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
  }
};

}  // namespace pd::cpu

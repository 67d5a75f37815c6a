#pragma once

// KV in 8 bits, as device/kv_q8.h defines it. It becomes f16 exactly, so the products stay the
// same.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

// A page's keys of one head, its values, or its latent rows, from some position on. A code is
// stored with 128 added.
struct CodedRows {
  std::uint8_t* codes;   // [positions][pitch]
  std::uint8_t* scales;  // [positions][pitch / q8::kBlock]

  // `part` is a layer's part of the page that has `position`, and `index` counts its matrices.
  __device__ static CodedRows at(void* part, int index, int pitch, int position) {
    std::uint8_t* first = static_cast<std::uint8_t*>(part) + index * coded_bytes(pitch);
    const int slot = position % kPageTokens;
    return {first + slot * pitch, first + kPageTokens * pitch + slot * (pitch / q8::kBlock)};
  }
  // The values of these keys.
  __device__ CodedRows values(int pitch) const {
    return {codes + coded_bytes(pitch), scales + coded_bytes(pitch)};
  }
};

// Two numbers in f16, from the low or the high half of four codes.
__device__ inline unsigned decode_pair(unsigned codes, bool high, unsigned scale) {
  // Below 0x64, a byte is the f16 for 1024 + that byte.
  const unsigned raised = __byte_perm(codes, 0x64646464, high ? 0x4342 : 0x4140);
  const unsigned steps = scale * 0x00800080;
  const half2 small =
      __hfma2(*reinterpret_cast<const half2*>(&raised), __float2half2_rn(1 / q8::kHalfFactor),
              __float2half2_rn(-(1024 + 128) / q8::kHalfFactor));
  const half2 pair = __hmul2(small, *reinterpret_cast<const half2*>(&steps));
  return *reinterpret_cast<const unsigned*>(&pair);
}

// A scale of 0 gives zeros, whatever the codes.
__device__ inline uint4 decode_eight(uint2 codes, unsigned scale) {
  return {decode_pair(codes.x, false, scale), decode_pair(codes.x, true, scale),
          decode_pair(codes.y, false, scale), decode_pair(codes.y, true, scale)};
}

// Numbers i and i + 1 of a row, where i is even.
struct CodedPair {
  unsigned codes;
  unsigned scale;

  // The whole warp calls it, each lane with the pair after that of the lane before.
  __device__ static CodedPair of(half2 pair) {
    // Without its sign, a NaN has higher bits than any number.
    const unsigned bits = *reinterpret_cast<const unsigned*>(&pair) & 0x7FFF7FFF;
    unsigned largest = max(bits & 0xFFFF, bits >> 16);
#pragma unroll
    for (int offset = 1; offset < q8::kBlock / 2; offset *= 2)
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, offset));
    const unsigned scale = q8::scale_for(__half2float(__ushort_as_half(largest)));
    const unsigned low = q8::code_of(__low2float(pair), q8::step_of(scale)) + 128;
    const unsigned high = q8::code_of(__high2float(pair), q8::step_of(scale)) + 128;
    return {low | high << 8, scale};
  }
  __device__ static CodedPair load(const CodedRows& row, int i) {
    return {*reinterpret_cast<const std::uint16_t*>(row.codes + i), row.scales[i / q8::kBlock]};
  }

  __device__ void store(const CodedRows& row, int i) const {
    *reinterpret_cast<std::uint16_t*>(row.codes + i) = codes;
    if (i % q8::kBlock == 0) row.scales[i / q8::kBlock] = scale;
  }
  __device__ half2 decoded() const {
    const unsigned bits = decode_pair(codes, false, scale);
    return *reinterpret_cast<const half2*>(&bits);
  }
};

// Rounds a head that this warp has just written to shared memory, and perhaps stores its codes.
template <int kDim>
__device__ void code_head(half* head, const CodedRows& row, bool stores) {
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kDim; first += 64) {
    const int i = first + threadIdx.x % 32 * 2;
    half2& pair = *reinterpret_cast<half2*>(head + i);
    const CodedPair coded = CodedPair::of(pair);
    pair = coded.decoded();
    if (stores) coded.store(row, i);
  }
  __syncwarp();
}

// Shared memory for kKeys rows on their way to f16. The whole block calls both functions, with a
// pitch that is a multiple of q8::kBlock and at most kDim.
template <int kKeys, int kDim, int kThreads>
struct alignas(16) CodedRun {
  static_assert(kKeys % 16 == 0 && kPageTokens % kKeys == 0);
  std::uint8_t codes[kKeys * kDim];
  std::uint8_t scales[kKeys * kDim / q8::kBlock];

  // In the background, from a position that is a multiple of kKeys.
  __device__ void fetch(const CodedRows& from, int pitch) {
    for (int at = threadIdx.x * 16; at < kKeys * pitch; at += kThreads * 16)
      fetch_or_zero(codes + at, from.codes + at, true);
    for (int at = threadIdx.x * 16; at < kKeys * pitch / q8::kBlock; at += kThreads * 16)
      fetch_or_zero(scales + at, from.scales + at, true);
  }

  // Rows from `stored` on become zeros: a stray NaN would survive a weight of 0.
  template <int kRow>
  __device__ void decode(half (&to)[kKeys][kRow], int pitch, int stored) const {
    static_assert(kKeys * kDim % (kThreads * 8) == 0);
#pragma unroll 4
    for (int first = 0; first < kKeys * kDim; first += kThreads * 8) {
      const int key = (first + threadIdx.x * 8) / kDim;
      const int i = (first + threadIdx.x * 8) % kDim;
      const unsigned at = key * pitch + i;
      *reinterpret_cast<uint4*>(&to[key][i]) =
          decode_eight(*reinterpret_cast<const uint2*>(codes + at),
                       key < stored && i < pitch ? scales[at / q8::kBlock] : 0);
    }
  }
};

}  // namespace pd::cuda

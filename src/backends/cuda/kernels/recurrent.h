#pragma once

#include "backends/cuda/kernels/kernels.h"

// The kernels of the layers that keep a state. Each reads Row::states[layer] and overwrites it.
// A guess goes on from the row before it.
namespace pd::cuda {

// Goes through the batch's single rows and its tiles.
struct Convolve {
  const Batch* batch = nullptr;
  int layer = 0;
  ConvSpec spec;
  const float* weights = nullptr;
  const float* bias = nullptr;
  const float* projected = nullptr;  // [rows][width], beginning with the channels
  int width = 0;
  void* out = nullptr;  // [rows][out_width]
  int out_width = 0;
  DType out_type = DType::kF32;
};
// As ShortConvSpec says, from its k, v and gate.
void short_conv(const Launch& launch, const Convolve& args, int runs, int tiles);

// Queries and keys leave the convolution in f32, with each head padded with zeros.
constexpr int padded_key_dim(const LinearAttentionSpec& spec) {
  return spec.key_dim <= 128 ? 128 : 256;
}
constexpr int mixed_width(const LinearAttentionSpec& spec) {
  return round_up(2 * spec.key_heads * padded_key_dim(spec) + spec.heads * spec.value_dim, +kPad);
}
// For the tiles only.
void convolve_heads(const Launch& launch, const Convolve& args, const LinearAttentionSpec& spec,
                    int tiles);

inline constexpr int kChunkTokens = 32;
inline constexpr int kChunkTerms = 2 * kChunkTokens + 4;

// From the convolution's result to y, with any skip.
struct Recurrence {
  const Batch* batch = nullptr;
  int layer = 0;
  LinearAttentionSpec spec;
  std::size_t state_offset = 0;  // past the convolution's
  const float* mixed = nullptr;  // [rows][mixed_width]
  const float* steps = nullptr;  // [rows][steps_width]: each head's step, then any strengths
  int steps_width = 0;
  const float* step_bias = nullptr;
  const float* rate = nullptr;
  const float* skip = nullptr;   // may be null
  float* y = nullptr;            // [rows][v_dim]
  float* terms = nullptr;        // scratch for tiles: [rows][heads][kChunkTerms]
  unsigned* arrivals = nullptr;  // [runs][key_heads], zero between kernels
};
void recur_tiles(const Launch& launch, const Recurrence& args, int tiles);  // two kernels

// The norm and the gate, in the order of the spec's rule.
struct GatedNorm {
  const Batch* batch = nullptr;
  LinearAttentionSpec spec;
  const float* y = nullptr;
  const float* gates = nullptr;  // rows lie `gates_width` apart
  int gates_width = 0;
  const float* norm = nullptr;
  void* out = nullptr;  // [rows][v_dim, padded]
  DType out_type = DType::kF32;
};
void gated_norm(const Launch& launch, const GatedNorm& args, int rows);

// The batch's single rows, from the convolution's input on. Where a block has all that a norm
// needs, it does that too, and gated_norm leaves these rows alone.
inline constexpr int kSingleColumns = 128;
constexpr bool norms_its_singles(const LinearAttentionSpec& spec) {
  return spec.norm_size == spec.value_dim && spec.value_dim <= kSingleColumns;
}
void recur_singles(const Launch& launch, const Convolve& conv, const Recurrence& args,
                   const GatedNorm& norm, Runs runs);

}  // namespace pd::cuda

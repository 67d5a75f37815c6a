#pragma once

#include "backends/cuda/kernels/kernels.h"

// The kernels of LatentAttentionSpec. Head h of row r is a visit, with the number r * heads + h,
// so that the heads' own matrices can be multiplied as experts are.
namespace pd::cuda {

inline constexpr int kMaxLatentRow = 576;

// A layer's part of a page is f16 [kPageTokens][latent_pitch], padded with zeros, or in q8 has rows
// of coded_pitch.
constexpr int latent_pitch(const LatentAttentionSpec& spec) {
  return round_up(spec.latent + spec.rope_dim, +kPad);
}

constexpr int coded_pitch(int row_dim) { return round_up(row_dim, +q8::kBlock); }

struct LatentAttention {
  const Batch* batch = nullptr;
  LatentAttentionSpec spec;
  KvPlace place;
  bool coded = false;
  float eps = 0;
  const float2* angles = nullptr;  // as for Attention
  int all_pairs = 0;

  const float* kv = nullptr;  // [rows][latent_pitch]: the raw latent, then the raw k_rope
  const float* latent_norm = nullptr;
  const float* q = nullptr;  // [rows][q_width]: all heads' q_plain, then their raw q_rope
  int q_width = 0;
  const float* absorbed = nullptr;  // [visits][latent, padded]: k_up * q_plain

  void* out = nullptr;  // [visits][latent, padded]
  DType out_type = DType::kF32;
  float* partials = nullptr;  // scratch for splits: [singles][splits][heads][kMaxLatentRow + 2]
};

// Finishes and stores each row's KV, and gives each visit its own head as a choice.
void store_latents(const Launch& launch, const LatentAttention& args, Choice* choices, int rows);
// As attend_singles and attend_tiles, once the KV is stored.
void attend_latent_singles(const Launch& launch, const LatentAttention& args, int rows, int splits);
void attend_latent_tiles(const Launch& launch, const LatentAttention& args, int tiles);
inline constexpr int kLatentsPerSplit = 128;
inline constexpr int kLatentBlockVisits = 32;

// Copies `dim` numbers of each head, and fills the rest of each row with zeros.
struct MoveHeads {
  struct Layout {
    int head_pitch = 0;
    int row_pitch = 0;
  };
  int heads = 0;
  int dim = 0;
  const float* from = nullptr;
  Layout from_layout;
  void* to = nullptr;
  Layout to_layout;
  DType to_type = DType::kF32;
};
void move_heads(const Launch& launch, const MoveHeads& args, int rows);

// `copy.heads.dim` is the size of a whole row.
void copy_latents(const Launch& launch, const KvCopy& copy);

}  // namespace pd::cuda

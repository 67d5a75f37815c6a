#pragma once

#include <cuda_runtime_api.h>

#include "backends/cuda/kernels/batch.h"

// Each function queues one kernel, or throws Error. A count of rows, tiles or outputs is the size
// of the grid, and may be more than the Batch holds.
namespace pd::cuda {

struct Gpu {
  int multiprocessors = 0;
  int block_shared_bytes = 0;  // the most that a block may ask for
  bool hopper = false;         // whether it, and the code it was given, have what sm_90 added
};
Gpu current_gpu();

struct Launch {
  cudaStream_t stream = nullptr;
  Gpu gpu;
  // Start while the kernel before is still running, and fetch weights until its results are there.
  // Only Hopper can.
  bool overlap = false;
  // How much of an SM's fast memory is shared memory, in percent; the rest is its cache. Kernels
  // can share an SM only if they agree on it.
  int shared_share = 25;
};

// hidden[row] = embedding[token]; angles[row] = the cosines, then the sines, for its position.
struct Embed {
  const Batch* batch = nullptr;
  DeviceMatrix embedding;
  const float* frequencies = nullptr;
  float rope_scale = 1;
  int head_dim = 0;
  float* hidden = nullptr;
  float* angles = nullptr;
};
void embed(const Launch& launch, const Embed& args, int rows);

// out = weight * x for one token, with the norm before it and the step after it fused in.
struct Matvec {
  DeviceMatrix weight;
  const float* x = nullptr;
  const float* norm = nullptr;  // null for none
  float eps = 0;
  int norm_size = 0;  // cols without the padding
  float* out = nullptr;
  // kAdd is never with a norm. For kSwiglu, rows alternate gate and up.
  enum Then { kStore, kAdd, kSwiglu } then = kStore;
};
void plain_matvec(const Launch& launch, const Matvec& args);
void packed_matvec(const Launch& launch, const Matvec& args);

// out[tokens][width] = (or +=) x[tokens][cols] * weight, for packed weights. `x` has their type;
// `out` has that type or f32, and always f32 to accumulate.
struct Product {
  DeviceMatrix weight;
  const void* x = nullptr;
  int tokens = 0;
  void* out = nullptr;
  DType out_type = DType::kF32;
  int width = 0;
  bool accumulate = false;
};
void packed_product(const Launch& launch, const Product& args);

// Writes each row r of packed weights to row out_of(r) of a plain matrix of their type.
void expand(const Launch& launch, const DeviceMatrix& weight, void* out);

// Copies the rows that are the batch's outputs, in their order, and fills the rest with zeros.
struct Pick {
  const void* from = nullptr;
  void* to = nullptr;
  std::size_t row_bytes = 0;  // a multiple of 16
};
void pick_outputs(const Launch& launch, const Batch* batch, const Pick& first, const Pick& second,
                  int outputs);

struct Norm {
  const float* x = nullptr;
  const float* weight = nullptr;
  float eps = 0;
  int size = 0;
  void* out = nullptr;
  DType out_type = DType::kF32;
};
void rms_norm(const Launch& launch, const Norm& args, int rows);

// out[i] = silu(pairs[2i]) * pairs[2i + 1], for a multiple of kPad numbers.
void swiglu(const Launch& launch, const void* pairs, void* out, DType type, std::size_t count);

// From a layer's raw projections to its attention's result: bias, norm, RoPE and the KV write too.
struct Attention {
  const Batch* batch = nullptr;
  Heads heads;
  int layer = 0;
  int window = 0;
  float eps = 0;
  const float* qkv = nullptr;     // [rows][qkv_width]
  const float* angles = nullptr;  // [rows][dim]
  const float* bias = nullptr;    // [qkv_width]; these three may be null
  const float* q_norm = nullptr;
  const float* k_norm = nullptr;
  void* out = nullptr;  // [rows][q_width]
  DType out_type = DType::kF32;

  void* queries = nullptr;       // scratch for tiles: f16 [rows][heads][padded_dim]
  float* partials = nullptr;     // scratch for splits: [blocks][kBlockHeads][padded_dim + 2]
  unsigned* arrivals = nullptr;  // [blocks], zero between kernels
};
// For the batch's single rows. A long context is cut into up to `splits` parts, a block for each.
void attend_singles(const Launch& launch, const Attention& args, int rows, int splits);
int positions_per_split(const Heads& heads);
// For the batch's other rows: two kernels.
void attend_tiles(const Launch& launch, const Attention& args, int rows, int tiles);
std::size_t tile_shared_bytes(const Heads& heads);

// Follows the rules of pd::sample. Both arrays are [outputs][vocab rounded up to kPad], and are
// overwritten.
struct Sample {
  const Batch* batch = nullptr;
  float* logits = nullptr;
  float* scratch = nullptr;
  int vocab = 0;
};
void sample(const Launch& launch, const Sample& args, int outputs);

// Between pages and an f16 slab in pinned host memory.
struct KvCopy {
  Heads heads;
  int layer = 0;
  Range tokens;
  std::byte* const* pages = nullptr;  // from the one that holds tokens.begin
  std::byte* slab = nullptr;
  bool into_pages = false;
};
void copy_kv(const Launch& launch, const KvCopy& args);

}  // namespace pd::cuda

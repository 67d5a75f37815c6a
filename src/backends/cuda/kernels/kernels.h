#pragma once

#include <cuda_runtime_api.h>

#include <climits>
#include <span>

#include "backends/cuda/kernels/batch.h"
#include "model/spec.h"

// Each function queues one kernel, or throws Error. A count of rows, tiles or outputs is the size
// of the grid, and may be more than the Batch holds.
namespace pd::cuda {

struct Gpu {
  int multiprocessors = 0;
  int block_shared_bytes = 0;  // the most that a block may ask for
  // Whether it, and the code it was given, have what sm_90 added for all later cards, and the
  // warpgroup products that it alone has.
  bool hopper = false;
  bool warpgroups = false;

  // As an RTX 30 or 40 is, but for the number of SMs.
  Gpu as_baseline() const { return {multiprocessors, std::min(block_shared_bytes, 99 << 10)}; }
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

// out[row] = table[token] * scale, with rms before the factor if `eps` is not negative.
struct Lookup {
  const Batch* batch = nullptr;
  DeviceMatrix table;
  float* out = nullptr;
  float scale = 1;
  float eps = -1;
  int norm_size = 0;
  // If there are pairs, angles[row] gets their cosines and sines for the row's position.
  int pairs = 0;
  const float2* turns = nullptr;  // [pairs], each a frequency and a scale
  float2* angles = nullptr;
};
void look_up(const Launch& launch, const Lookup& args, int rows);

constexpr int inputs_of(Activation activation) {
  return activation == Activation::kSquaredRelu ? 1 : 2;
}

// An expert that a token visits, and how much of its result the token takes.
struct alignas(8) Choice {
  int expert = 0;
  float weight = 0;
};

// What becomes of a product. For kActivate, rows are as for `activate`.
enum class Then { kStore, kAdd, kActivate };

// out = weight * x + bias for a few tokens, with the norm before it and the step after it fused in.
struct Matvec {
  const float* x = nullptr;
  const float* norm = nullptr;  // null for none
  float eps = 0;
  int norm_size = 0;  // cols without the padding
  float* out = nullptr;
  Then then = Then::kStore;  // kAdd is never with a norm
  Activation activation = Activation::kSilu;
  const float* bias = nullptr;  // may be null; [experts][bias_step] with choices
  int tokens = 1;
  int x_step = 0;  // between two tokens
  int out_step = 0;
  // Only for packed weights: scratch of quads_bytes for several tokens, and if not 0, how many SMs
  // a small product takes.
  void* quads = nullptr;
  int sms = 0;

  // With choices, a token has `count` products, each by its expert's weights.
  struct Chosen {
    const Choice* choices = nullptr;
    int count = 1;
    // The kernel before makes the choices. If not, one with `fresh` has run since that did.
    bool fresh = false;
    int x_step = 0;  // between the inputs of two choices
    int out_step = 0;
    int bias_step = 0;
    // Into one, by their weights; only for packed weights, and no norm.
    bool summed = false;
  } chosen;
};
// Packed weights are read once for this many tokens, and plain ones for each.
inline constexpr int kFewTokens = 8;
inline constexpr int kQuadTokens = 4;
inline constexpr int kQuadBytes = 2336;  // for the columns of a patch
constexpr std::size_t quads_bytes(int tokens, int cols) {
  return std::size_t{kQuadBytes} * round_up(tokens, +kFewTokens) / kQuadTokens *
         ceil_div(cols, +kPatchCols);
}
// Of packed weights, rounded up to whole patches, and over all choices that are summed.
inline constexpr int kMostMatvecCols = 64 << 10;
inline constexpr int kMostParts = 4;
// Whether the SMs have room for about all of its weights, and can fetch them ahead of time.
constexpr bool is_small_product(const Gpu& gpu, std::size_t bytes) {
  return gpu.hopper && bytes < (std::size_t{200} << 10) * gpu.multiprocessors;
}
void plain_matvec(const Launch& launch, const DeviceMatrix& weight, const Matvec& args);
void packed_matvec(const Launch& launch, std::span<const DeviceMatrix> parts, const Matvec& args);

// Copies the rows that are the batch's outputs, in their order, and fills the rest with zeros.
struct Pick {
  const void* from = nullptr;
  void* to = nullptr;
  std::size_t row_bytes = 0;  // a multiple of 16
};
void pick_outputs(const Launch& launch, const Batch* batch, const Pick& first, const Pick& second,
                  int outputs);

// Here and below, a row of `size` numbers is padded to a multiple of kPad.
struct Norm {
  const float* x = nullptr;
  const float* weight = nullptr;  // null only to change the type
  float eps = 0;
  int size = 0;
  void* out = nullptr;
  DType out_type = DType::kF32;
};
void rms_norm(const Launch& launch, const Norm& args, int rows);

// Like rms_norm, but into `width` columns of wider rows. What it has no numbers for becomes zero.
struct Place {
  const Batch* batch = nullptr;
  const float* x = nullptr;  // null for Batch::given, whose rows have no padding
  const float* weight = nullptr;
  float eps = 0;
  int size = 0;
  float* out = nullptr;
  int width = 0;
  int pitch = 0;
};
void place_rows(const Launch& launch, const Place& args, int rows);

// How a branch's result joins the rows: x = (x + norm(result + bias)) * scale.
struct Joining {
  const float* bias = nullptr;  // both may be null
  const float* norm = nullptr;
  float eps = 0;
  float scale = 1;

  bool only_adds() const { return !norm && scale == 1; }
};
void join(const Launch& launch, const float* result, const Joining& how, int size, float* x,
          int rows);

// Makes `count` numbers, a multiple of kPad. Each is from a gate and the up that follows it, or
// from just an up. `in` has the type of `out`, or is f32.
void activate(const Launch& launch, Activation activation, const void* in, DType in_type, void* out,
              DType out_type, std::size_t count);

// out = activation(gate, norm(projected) + spec.table_scale * looked_up), as in LayerInputSpec.
struct LayerInput {
  LayerInputSpec spec;
  const float* projected = nullptr;
  const float* gate = nullptr;
  const float* norm = nullptr;
  const float* looked_up = nullptr;  // rows lie `table_width` apart
  int table_width = 0;
  void* out = nullptr;
  DType out_type = DType::kF32;
};
void mix_layer_input(const Launch& launch, const LayerInput& args, int rows);

// x = cap * tanh(x / cap)
void soft_cap(const Launch& launch, float cap, float* x, std::size_t count);

// From a layer's raw projections to its attention's result: bias, norm, RoPE and the KV write too.
struct Attention {
  const Batch* batch = nullptr;
  Heads heads;
  KvPlace place;
  bool shares_kv = false;  // an earlier layer has written there
  int window = 0;
  float scale = 1;
  QueryGrowth growth;
  float eps = 0;

  // A row has the queries, then the keys. Values and gates start at these columns.
  const float* projected = nullptr;  // [rows][width]
  int width = 0;
  int values_at = 0;
  int gates_at = -1;  // negative for none

  const float2* angles = nullptr;  // [rows][all_pairs], from this layer's first pair
  int all_pairs = 0;
  int pairs = 0;
  const float* bias = nullptr;  // of all query, key and value heads; these four may be null
  const float* q_norm = nullptr;
  const float* k_norm = nullptr;
  const float* sinks = nullptr;
  bool v_norm = false;
  void* out = nullptr;  // [rows][q_width]
  DType out_type = DType::kF32;

  void* queries = nullptr;       // scratch for tiles: f16 [rows][heads][padded_dim]
  float* partials = nullptr;     // scratch for splits: [blocks][2 * kBlockHeads][padded_dim + 2]
  unsigned* arrivals = nullptr;  // [blocks], zero between kernels
};
// For the batch's single rows. A long context is cut into up to `splits` parts, a block for each.
void attend_singles(const Launch& launch, const Attention& args, Runs runs, int splits);
constexpr int blocks_per_split(const Heads& heads, Runs runs) {
  return heads.head_blocks() * runs.count * ceil_div(runs.longest, heads.block_rows());
}
int positions_per_split(const Heads& heads);
// For the batch's other rows: two kernels. A short context has up to kShortContext positions.
inline constexpr int kShortContext = 256;
void attend_tiles(const Launch& launch, const Attention& args, int rows, int tiles,
                  bool short_context);
// The second of them, on a card with warpgroups.
inline constexpr int kMostWarpgroupDim = 256;
void attend_with_warpgroups(const Launch& launch, const Attention& args, int tiles);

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
  std::size_t kv_offset = 0;
  Range tokens;
  std::byte* const* pages = nullptr;  // from the one that holds tokens.begin
  std::byte* slab = nullptr;
  bool into_pages = false;
};
void copy_kv(const Launch& launch, const KvCopy& args);

}  // namespace pd::cuda

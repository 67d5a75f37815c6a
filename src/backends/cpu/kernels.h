#pragma once

#include <bit>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "backends/cpu/panels.h"
#include "base/types.h"
#include "device/kv_q8.h"
#include "device/retention.h"
#include "model/matrix.h"
#include "model/spec.h"

namespace pd::cpu {

// out[token][row] = (or +=) the dot product of a weight row with a token's input.
struct Product {
  Matrix weight;
  Range rows;
  const float* input = nullptr;  // [tokens][cols] for stream, as pack leaves it for multiply
  int tokens = 0;
  float* out = nullptr;  // [tokens][out_stride], indexed by the weight's own row numbers
  std::size_t out_stride = 0;
  bool accumulate = false;
};

// The same for quantised weights.
struct Int8Product {
  Scheme scheme;
  int cols = 0;
  const std::byte* panels = nullptr;  // the whole matrix's
  std::size_t panel_bytes = 0;
  Range rows;                        // from a multiple of the lanes
  const Int8Chunk* input = nullptr;  // rounded for the scheme's centre
  int tokens = 0;
  float* out = nullptr;
  std::size_t out_stride = 0;
  bool accumulate = false;
};

// Causal attention for consecutive tokens and some of the query heads that share one KV head.
struct Attention {
  const float* queries = nullptr;  // [tokens][stride], at the first of the heads
  float* out = nullptr;            // likewise
  std::size_t stride = 0;
  Range positions;
  int heads = 0;  // positions.size() * heads <= kAttentionRows
  int head_dim = 0;
  int window = 0;                                                  // 0 for none
  float scale = 1;                                                 // of the scores
  const float* sinks = nullptr;                                    // [heads], if any
  const std::vector<std::shared_ptr<std::byte>>* pages = nullptr;  // a KvPages::Table
  std::size_t keys_offset = 0;                                     // see KvLayout
  std::size_t values_offset = 0;
  int value_stride = 0;
  // If above 0, a position has only a row among the values. All of it is the key, and so many of
  // its first numbers are the value, and fill the start of a head's `out`.
  int latent = 0;
  bool coded = false;  // the pages are q8
};

// Takes some channels of a convolution through one sequence's tokens. Pointers are at the first.
struct Convolution {
  ConvSpec spec;
  int size = 0;                    // of the channels here
  const float* weights = nullptr;  // [taps][spec.channels]
  const float* bias = nullptr;
  float* state = nullptr;  // [taps - 1][spec.channels]
  int tokens = 0;
  std::size_t stride = 0;
  float* values = nullptr;         // [tokens][stride]: the inputs, which the results replace
  const float* factors = nullptr;  // likewise; if any, they multiply the inputs
  const float* gates = nullptr;    // and these the results, which otherwise go through SiLU
};

// Takes one head of linear attention through one sequence's tokens. For each of them:
//   S *= decay, then S += k (strength (v - S' k))', where only the delta rule has the S' k
//   and then S' q + skip v replaces v
struct Recurrence {
  bool delta = false;
  float skip = 0;
  int key_dim = 0;  // up to LinearAttentionSpec::kMaxDim
  int value_dim = 0;
  float* state = nullptr;  // S, as [key_dim][value_dim]
  int tokens = 0;
  const float* decays = nullptr;  // [tokens]
  const float* strengths = nullptr;
  const float* queries = nullptr;  // [tokens][key_stride]
  const float* keys = nullptr;
  std::size_t key_stride = 0;
  float* values = nullptr;  // [tokens][value_stride]
  std::size_t value_stride = 0;
};

inline constexpr int kProductRows = 96;     // the most that multiply takes at once
inline constexpr int kPanelRows = 24;       // that it widens at a time
inline constexpr int kProductDepth = 2048;  // the most columns in a block; see stream-inl.h
inline constexpr int kProductStep = 64;     // blocks, and tiles of inputs, are multiples of this
inline constexpr int kPanelFloats = kPanelRows * kProductDepth + 256;  // a spare line for each lane
inline constexpr int kStreams = 4;  // rows or panels that are read at once for one token, at least
inline constexpr int kAttentionRows = 48;
inline constexpr int kConvChannels = LinearAttentionSpec::kMaxDim;  // the most in a task

// Queries, sums and scores; then a tile of latent rows in f16, as keys and as rows; then the steps
// of a page in q8.
constexpr std::size_t attention_scratch_floats(std::size_t value_stride) {
  return kAttentionRows * (2 * value_stride + kPageTokens) + value_stride * kPageTokens / 2 +
         2 * kPageTokens * value_stride / q8::kBlock;
}

inline constexpr int kMatrixStreamTokens = 7;  // the fewest for a matrix unit's stream
inline constexpr int kMatrixTokens = 17;       // and for its other products
inline constexpr int kMatrixDepth = 256;       // columns that it splits at a time
inline constexpr int kMatrixRows = 384;        // the most that gain from sharing a call
inline constexpr int kMatrixStep = 32;  // the rows, columns and tokens that it works on at once

// Products on a matrix unit, which otherwise do as their namesakes in Kernels. Those of plain
// weights round differently from them.
struct MatrixKernels {
  // A tile takes round_up(cols, kMatrixStep) * width floats.
  void (*pack)(const float* input, int tokens, int cols, int width, float* tile) = nullptr;
  void (*multiply)(const Product&, float* scratch) = nullptr;  // for f16 and bf16
  // The same for fewer than kMatrixTokens, and equal to it in every bit.
  void (*stream)(const Product&, float* scratch) = nullptr;
  void (*multiply_int8)(const Int8Product&) = nullptr;

  // The width of the tiles for a product of so many tokens.
  static int tile_width(int tokens) {
    return tokens < kMatrixTokens ? static_cast<int>(std::bit_ceil<unsigned>(tokens)) : kMatrixStep;
  }
  static std::size_t scratch_floats(int tokens) {
    return kMatrixStep * kMatrixDepth + round_up<std::size_t>(tokens, kMatrixStep) * kMatrixRows;
  }
};

// The kernels for one instruction set. Each runs on the calling thread and takes any size.
struct Kernels {
  std::string_view name;
  int lanes = 0;
  int stream_tokens = 0;  // the most for which stream is faster than multiply
  int tile_tokens = 0;    // tokens that multiply works on at once

  // For a few tokens: bound by reading the weights.
  void (*stream)(const Product&) = nullptr;

  // Turns up to tile_tokens inputs, [tokens][cols], into one tile, which takes
  // round_up(cols, kProductStep) * tile_tokens floats.
  void (*pack)(const float* input, int tokens, int cols, float* tile) = nullptr;
  // For many tokens: bound by arithmetic. Equal to stream in every bit.
  // Scratch: kPanelFloats + kProductRows * round_up(tokens, tile_tokens) floats.
  void (*multiply)(const Product&, float* scratch) = nullptr;

  // Rounds one token's inputs.
  void (*round_inputs)(const float* input, int cols, int centre, const Int8Slots&) = nullptr;
  void (*multiply_int8)(const Int8Product&) = nullptr;

  // Scratch: attention_scratch_floats(value_stride).
  void (*attend)(const Attention&, float* scratch) = nullptr;
  void (*convolve)(const Convolution&) = nullptr;
  void (*recur)(const Recurrence&) = nullptr;

  // `out` may be `x`, and `weight` may be null.
  void (*rms_norm)(const float* x, const float* weight, int size, float eps, float* out) = nullptr;
  // Turns the first `dim` numbers of a head, with `angles` as Rope::angles writes them.
  void (*rotate)(float* head, const float* angles, int dim) = nullptr;
  // The result replaces `gate`.
  void (*activate)(Activation, float* gate, const float* up, int size) = nullptr;
  // x *= sigmoid(gate)
  void (*gate_by_sigmoid)(float* x, const float* gate, int size) = nullptr;
  // x = cap * tanh(x / cap)
  void (*soft_cap)(float* x, float cap, int size) = nullptr;
  // x += factor * y
  void (*add_scaled)(float* x, const float* y, float factor, int size) = nullptr;

  std::optional<MatrixKernels> matrix;
};

// Those that this processor can run, best first; never empty.
std::vector<Kernels> supported_kernels();

}  // namespace pd::cpu

#include "backends/cpu/forward.h"

#include <algorithm>
#include <cstring>

namespace pd::cpu {
namespace {

float* row_of(const Buffer& buffer, int row, std::size_t width) {
  return buffer.as<float>() + row * width;
}

void add_bias(float* x, const std::vector<float>& bias) {
  for (std::size_t i = 0; i < bias.size(); ++i) x[i] += bias[i];
}

}  // namespace

Forward::Forward(const Model& model, const Kernels& kernels, int threads)
    : model_(model),
      spec_(model.spec),
      kernels_(kernels),
      layout_(spec_),
      pool_(threads),
      scratch_(threads) {}

float* Forward::begin(std::span<const Segment> segments) {
  segments_.assign(segments.begin(), segments.end());
  rows_.clear();
  for (int segment = 0; segment < std::ssize(segments); ++segment) {
    const auto [first, end] = segments[segment].positions;
    for (int position = first; position < end; ++position) rows_.push_back({segment, position});
  }
  kv_overflowed_.assign(rows_.size(), 0);

  const std::size_t count = rows_.size();
  const std::size_t padded = round_up(rows(), kernels_.tile_tokens);
  for (Buffer* buffer : {&hidden_, &normed_}) buffer->fit<float>(count * spec_.hidden);
  for (Buffer* buffer : {&q_, &attended_}) buffer->fit<float>(count * spec_.q_dim());
  for (Buffer* buffer : {&k_, &v_}) buffer->fit<float>(count * spec_.kv_dim());
  for (Buffer* buffer : {&gate_, &up_}) buffer->fit<float>(count * spec_.intermediate);
  packed_.fit<float>(padded * std::max({spec_.hidden, spec_.q_dim(), spec_.intermediate}));
  for (Buffer& scratch : scratch_) {
    scratch.fit<float>(kProductRows * (kProductDepth + padded));
    scratch.fit<float>(kAttentionRows * (2 * layout_.value_stride() + kPageTokens));
  }

  const std::size_t dim = spec_.head_dim;
  angles_.fit<float>(count * dim);
  for (int row = 0; row < rows(); ++row) {
    spec_.rope.angles(rows_[row].position, {row_of(angles_, row, dim), dim});
  }
  return hidden_.as<float>();
}

void Forward::run_layer(int layer) {
  const LayerWeights& w = model_.layers[layer];
  project_qkv(w);
  rotate_and_store(layer);
  if (layer == spec_.layers - 1) keep_output_rows();
  if (rows_.empty()) return;
  attend(layer);
  project(w.out, prepare(attended_.as<float>(), spec_.q_dim()), hidden_.as<float>(), true);
  run_mlp(w);
}

std::span<const float> Forward::logits() {
  if (rows_.empty()) return {};
  const std::size_t count = rows_.size() * spec_.vocab;
  float* out = logits_.fit<float>(count);
  project(model_.head, prepare(hidden_.as<float>(), spec_.hidden, model_.final_norm), out, false);
  return {out, count};
}

bool Forward::kv_is_finite(int segment) const {
  auto first = kv_overflowed_.begin();
  for (int before = 0; before < segment; ++before) first += segments_[before].positions.size();
  return std::count(first, first + segments_[segment].positions.size(), 1) == 0;
}

// Weight rows in one task: few enough to even out among the threads, in whole register tiles.
int Forward::block_rows(int total) const {
  const int threads = pool_.size();
  const int blocks = tiled() ? round_up(ceil_div(total, kProductRows), threads) : 8 * threads;
  return round_up(ceil_div(total, blocks), 12);
}

// Norms the rows if given a weight, and lays them out as the next product wants them.
const float* Forward::prepare(const float* input, int cols, const std::vector<float>& norm) {
  const int step = kernels_.tile_tokens;
  const std::size_t width = cols;
  const float* ready = norm.empty() ? input : normed_.as<float>();
  pool_.run(ceil_div(rows(), step), [&](int tile, int /*thread*/) {
    const Range part = {tile * step, std::min((tile + 1) * step, rows())};
    for (int row = part.begin; row < part.end && !norm.empty(); ++row) {
      kernels_.rms_norm(input + row * width, norm.data(), cols, spec_.norm_eps,
                        row_of(normed_, row, width));
    }
    if (tiled()) {
      kernels_.pack(ready + part.begin * width, part.size(), cols,
                    row_of(packed_, part.begin, width));
    }
  });
  return tiled() ? packed_.as<float>() : ready;
}

void Forward::multiply(const Matrix& weight, Range block, const float* input, float* out,
                       bool accumulate, int thread) {
  block.end = std::min(block.end, weight.rows);
  const Product product = {
      weight, block, input, rows(), out, static_cast<std::size_t>(weight.rows), accumulate};
  if (tiled()) {
    kernels_.multiply(product, scratch_[thread].as<float>());
  } else {
    kernels_.stream(product);
  }
}

void Forward::project(const Matrix& weight, const float* input, float* out, bool accumulate) {
  const int step = block_rows(weight.rows);
  pool_.run(ceil_div(weight.rows, step), [&](int task, int thread) {
    multiply(weight, {task * step, (task + 1) * step}, input, out, accumulate, thread);
  });
}

// The three products share one input and one barrier.
void Forward::project_qkv(const LayerWeights& w) {
  const float* input = prepare(hidden_.as<float>(), spec_.hidden, w.attention_norm);
  const int step = block_rows(w.q.rows + w.k.rows + w.v.rows);
  const int q_tasks = ceil_div(w.q.rows, step);
  const int kv_tasks = ceil_div(w.k.rows, step);
  pool_.run(q_tasks + 2 * kv_tasks, [&](int task, int thread) {
    const bool is_q = task < q_tasks;
    const bool is_k = task < q_tasks + kv_tasks;
    const int block = is_q ? task : (task - q_tasks) % kv_tasks;
    multiply(is_q   ? w.q
             : is_k ? w.k
                    : w.v,
             {block * step, (block + 1) * step}, input,
             (is_q   ? q_
              : is_k ? k_
                     : v_)
                 .as<float>(),
             false, thread);
  });
}

void Forward::rotate_and_store(int layer) {
  const LayerWeights& w = model_.layers[layer];
  const int dim = spec_.head_dim;
  const auto rotate = [&](float* heads, int count, const std::vector<float>& norm, int row) {
    for (float* head = heads; head < heads + count * dim; head += dim) {
      if (!norm.empty()) kernels_.rms_norm(head, norm.data(), dim, spec_.norm_eps, head);
      kernels_.rotate(head, row_of(angles_, row, dim), dim);
    }
  };
  constexpr int kStep = 32;  // positions whose keys share a cache line
  pool_.run(ceil_div(rows(), kStep), [&](int task, int /*thread*/) {
    for (int row = task * kStep; row < std::min((task + 1) * kStep, rows()); ++row) {
      float* q = row_of(q_, row, spec_.q_dim());
      float* k = row_of(k_, row, spec_.kv_dim());
      float* v = row_of(v_, row, spec_.kv_dim());
      add_bias(q, w.q_bias);
      add_bias(k, w.k_bias);
      add_bias(v, w.v_bias);
      rotate(q, spec_.heads, w.q_norm, row);
      rotate(k, spec_.kv_heads, w.k_norm, row);
      const auto [segment, position] = rows_[row];
      if (!layout_.store(*segments_[segment].pages, layer, position, k, v, DType::kF32)) {
        kv_overflowed_[row] = 1;
      }
    }
  });
}

// Once the last layer has its KV, only rows that need logits have anything left to compute.
void Forward::keep_output_rows() {
  int kept = 0;
  for (int row = 0; row < rows(); ++row) {
    const Segment& segment = segments_[rows_[row].segment];
    if (rows_[row].position < segment.positions.end - segment.outputs) continue;
    for (const auto& [buffer, width] :
         {std::pair(&hidden_, spec_.hidden), std::pair(&q_, spec_.q_dim())}) {
      std::memmove(row_of(*buffer, kept, width), row_of(*buffer, row, width),
                   width * sizeof(float));
    }
    rows_[kept++] = rows_[row];
  }
  rows_.resize(kept);
}

void Forward::attend(int layer) {
  // A KV head's queries go together unless that would leave threads without work.
  const int group = spec_.group();
  const int cuts = std::max(pool_.size() / (rows() * spec_.kv_heads), 1);
  const int heads = std::min(ceil_div(group, cuts), kAttentionRows);
  const std::size_t stride = spec_.q_dim();

  attention_tasks_.clear();
  for (int end = rows(); end > 0;) {  // from the back, so that the longest tasks come first
    int row = end - 1;
    const int segment = rows_[row].segment;
    while (row > 0 && rows_[row - 1].segment == segment &&
           (end - row + 1) * heads <= kAttentionRows) {
      --row;
    }
    for (int kv_head = 0; kv_head < spec_.kv_heads; ++kv_head) {
      for (int head = 0; head < group; head += heads) {
        const int offset = (kv_head * group + head) * spec_.head_dim;
        attention_tasks_.push_back({.queries = row_of(q_, row, stride) + offset,
                                    .out = row_of(attended_, row, stride) + offset,
                                    .stride = stride,
                                    .positions = {rows_[row].position, rows_[end - 1].position + 1},
                                    .heads = std::min(heads, group - head),
                                    .head_dim = spec_.head_dim,
                                    .window = spec_.windows[layer],
                                    .pages = segments_[segment].pages,
                                    .keys_offset = layout_.keys_offset(layer, kv_head),
                                    .values_offset = layout_.values_offset(layer, kv_head),
                                    .value_stride = layout_.value_stride()});
      }
    }
    end = row;
  }
  pool_.run(static_cast<int>(attention_tasks_.size()), [&](int task, int thread) {
    kernels_.attend(attention_tasks_[task], scratch_[thread].as<float>());
  });
}

void Forward::run_mlp(const LayerWeights& w) {
  const float* input = prepare(hidden_.as<float>(), spec_.hidden, w.mlp_norm);
  const int width = spec_.intermediate;
  const int step = block_rows(width);
  pool_.run(ceil_div(width, step), [&](int task, int thread) {
    const Range block = {task * step, std::min((task + 1) * step, width)};
    multiply(w.gate, block, input, gate_.as<float>(), false, thread);
    multiply(w.up, block, input, up_.as<float>(), false, thread);
    for (int row = 0; row < rows(); ++row) {
      kernels_.swiglu(row_of(gate_, row, width) + block.begin,
                      row_of(up_, row, width) + block.begin, block.size());
    }
  });
  project(w.down, prepare(gate_.as<float>(), width), hidden_.as<float>(), true);
}

}  // namespace pd::cpu

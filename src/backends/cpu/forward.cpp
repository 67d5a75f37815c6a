#include "backends/cpu/forward.h"

#include <algorithm>
#include <array>
#include <atomic>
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

Forward::Forward(std::shared_ptr<const Weights> weights, const Kernels& kernels, int threads)
    : weights_(std::move(weights)),
      model_(weights_->model()),
      spec_(model_.spec),
      attention_(spec_.attention(0)),
      mlp_(std::get<MlpSpec>(spec_.layers.front().feed_forward)),
      kernels_(kernels),
      layout_(spec_),
      pool_(threads),
      projector_(kernels_, pool_, spec_.norm_eps),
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
  hidden_.fit<float>(count * spec_.hidden);
  for (Buffer* buffer : {&q_, &attended_}) buffer->fit<float>(count * attention_.q_dim());
  for (Buffer* buffer : {&k_, &v_}) buffer->fit<float>(count * attention_.kv_dim());
  for (Buffer* buffer : {&gate_, &up_}) buffer->fit<float>(count * mlp_.width);
  for (Buffer& scratch : scratch_) {
    scratch.fit<float>(kAttentionRows * (2 * layout_.value_stride() + kPageTokens));
  }

  const std::size_t dim = attention_.head_dim;
  angles_.fit<float>(count * dim);
  for (int row = 0; row < rows(); ++row) {
    spec_.ropes.front().angles(rows_[row].position, {row_of(angles_, row, dim), dim});
  }
  return hidden_.as<float>();
}

void Forward::run_layer(int layer) {
  project_qkv(layer);
  rotate_and_store(layer);
  if (layer == spec_.layer_count() - 1) keep_output_rows();
  if (rows_.empty()) return;
  attend(layer);
  project(weights_->layer(layer).out, {attended_.as<float>(), rows()}, hidden_.as<float>(), true);
  run_mlp(layer);
}

std::span<const float> Forward::logits() {
  if (rows_.empty()) return {};
  const std::size_t count = rows_.size() * spec_.vocab;
  float* out = logits_.fit<float>(count);
  project(weights_->head(), {hidden_.as<float>(), rows(), model_.final_norm}, out, false);
  return {out, count};
}

bool Forward::kv_is_finite(int segment) const {
  auto first = kv_overflowed_.begin();
  for (int before = 0; before < segment; ++before) first += segments_[before].positions.size();
  return std::count(first, first + segments_[segment].positions.size(), 1) == 0;
}

// After a GPU's prefill this is most of the wait, so every thread takes some pages.
bool Forward::store_kv(const KvPages::Table& pages, const KvSlab& slab) {
  const int first = slab.tokens.begin / kPageTokens;
  std::atomic<bool> finite = true;
  pool_.run(ceil_div(slab.tokens.end, kPageTokens) - first, [&](int task, int /*thread*/) {
    const int begin = (first + task) * kPageTokens;
    const int end = std::min(begin + kPageTokens, slab.tokens.end);
    for (int at = std::max(begin, slab.tokens.begin); at < end; ++at) {
      if (!layout_.store(pages, slab.layer, at, slab.key(at), slab.value(at), slab.type))
        finite = false;
    }
  });
  return finite;
}

void Forward::project(const Weight& weight, const Projector::Input& input, float* out,
                      bool accumulate) {
  projector_.prepare(input, {&weight});
  const auto tasks = projector_.cut({weight.matrix.rows});
  pool_.run(static_cast<int>(tasks.size()), [&](int task, int thread) {
    projector_.multiply(weight, tasks[task].rows, out, accumulate, thread);
  });
}

// The three products share one input and one barrier.
void Forward::project_qkv(int layer) {
  const Weights::Layer& w = weights_->layer(layer);
  projector_.prepare({hidden_.as<float>(), rows(), model_.layers[layer].mixer_norm},
                     {&w.q, &w.k, &w.v});
  const std::array weights = {&w.q, &w.k, &w.v};
  const std::array outs = {q_.as<float>(), k_.as<float>(), v_.as<float>()};
  const auto tasks = projector_.cut({attention_.q_dim(), attention_.kv_dim(), attention_.kv_dim()});
  pool_.run(static_cast<int>(tasks.size()), [&](int task, int thread) {
    const auto [index, block] = tasks[task];
    projector_.multiply(*weights[index], block, outs[index], false, thread);
  });
}

void Forward::rotate_and_store(int layer) {
  const AttentionWeights& w = model_.layers[layer].attention;
  const int dim = attention_.head_dim;
  const auto rotate = [&](float* heads, int count, const std::vector<float>& norm, int row) {
    for (float* head = heads; head < heads + count * dim; head += dim) {
      if (!norm.empty()) kernels_.rms_norm(head, norm.data(), dim, spec_.norm_eps, head);
      kernels_.rotate(head, row_of(angles_, row, dim), dim);
    }
  };
  constexpr int kStep = 32;  // positions whose keys share a cache line
  pool_.run(ceil_div(rows(), kStep), [&](int task, int /*thread*/) {
    for (int row = task * kStep; row < std::min((task + 1) * kStep, rows()); ++row) {
      float* q = row_of(q_, row, attention_.q_dim());
      float* k = row_of(k_, row, attention_.kv_dim());
      float* v = row_of(v_, row, attention_.kv_dim());
      add_bias(q, w.q_bias);
      add_bias(k, w.k_bias);
      add_bias(v, w.v_bias);
      rotate(q, attention_.heads, w.q_norm, row);
      rotate(k, attention_.kv_heads, w.k_norm, row);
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
         {std::pair(&hidden_, spec_.hidden), std::pair(&q_, attention_.q_dim())}) {
      std::memmove(row_of(*buffer, kept, width), row_of(*buffer, row, width),
                   width * sizeof(float));
    }
    rows_[kept++] = rows_[row];
  }
  rows_.resize(kept);
}

void Forward::attend(int layer) {
  // A KV head's queries go together unless that would leave threads without work.
  const int group = attention_.group();
  const int cuts = std::max(pool_.size() / (rows() * attention_.kv_heads), 1);
  const int heads = std::min(ceil_div(group, cuts), kAttentionRows);
  const std::size_t stride = attention_.q_dim();

  attention_tasks_.clear();
  for (int end = rows(); end > 0;) {  // from the back, so that the longest tasks come first
    int row = end - 1;
    const int segment = rows_[row].segment;
    while (row > 0 && rows_[row - 1].segment == segment &&
           (end - row + 1) * heads <= kAttentionRows) {
      --row;
    }
    for (int kv_head = 0; kv_head < attention_.kv_heads; ++kv_head) {
      for (int head = 0; head < group; head += heads) {
        const int offset = (kv_head * group + head) * attention_.head_dim;
        attention_tasks_.push_back({.queries = row_of(q_, row, stride) + offset,
                                    .out = row_of(attended_, row, stride) + offset,
                                    .stride = stride,
                                    .positions = {rows_[row].position, rows_[end - 1].position + 1},
                                    .heads = std::min(heads, group - head),
                                    .head_dim = attention_.head_dim,
                                    .window = spec_.attention(layer).window,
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

void Forward::run_mlp(int layer) {
  const Weights::Layer& w = weights_->layer(layer);
  projector_.prepare({hidden_.as<float>(), rows(), model_.layers[layer].feed_forward_norm},
                     {&w.gate, &w.up});
  const int width = mlp_.width;
  const auto tasks = projector_.cut({width});
  pool_.run(static_cast<int>(tasks.size()), [&](int task, int thread) {
    const Range block = tasks[task].rows;
    projector_.multiply(w.gate, block, gate_.as<float>(), false, thread);
    projector_.multiply(w.up, block, up_.as<float>(), false, thread);
    for (int row = 0; row < rows(); ++row) {
      kernels_.swiglu(row_of(gate_, row, width) + block.begin,
                      row_of(up_, row, width) + block.begin, block.size());
    }
  });
  project(w.down, {gate_.as<float>(), rows()}, hidden_.as<float>(), true);
}

}  // namespace pd::cpu

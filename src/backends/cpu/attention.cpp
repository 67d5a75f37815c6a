#include "backends/cpu/attention.h"

#include <algorithm>
#include <atomic>

namespace pd::cpu {

AttentionMixer::AttentionMixer(Batch& batch)
    : batch_(batch),
      layout_(batch.spec),
      angles_(batch.spec.ropes.size()),
      scratch_(batch.pool.size()) {}

void AttentionMixer::begin() {
  kv_overflowed_.assign(batch_.size(), 0);
  for (std::size_t index = 0; index < angles_.size(); ++index) {
    const Rope& rope = batch_.spec.ropes[index];
    Activations& angles = angles_[index];
    angles.reshape(batch_.size(), rope.dim());
    batch_.for_each_row([&](int row) {
      rope.angles(batch_.rows[row].position, {angles.row(row), angles.row(row + 1)});
    });
  }
}

void AttentionMixer::run(const AttentionSpec& spec, int layer, bool outputs_only,
                         Projector::Output out) {
  project(spec, layer);
  rotate_and_store(spec, layer);
  if (outputs_only) batch_.keep_output_rows({&q_, &gate_});
  if (batch_.rows.empty()) return;
  attend(spec, layer, q_, attended_);
  if (spec.gated) {
    batch_.for_each_row([&](int row) {
      batch_.kernels.gate_by_sigmoid(attended_.row(row), gate_.row(row), spec.q_dim());
    });
  }
  batch_.projector.project({attended_.data(), batch_.size()}, batch_.weights->layer(layer).out,
                           out);
}

bool AttentionMixer::kv_is_finite(int segment) const {
  const std::vector<Segment>& segments = batch_.segments;
  auto first = kv_overflowed_.begin();
  for (int before = 0; before < segment; ++before) first += segments[before].positions.size();
  return std::count(first, first + segments[segment].positions.size(), 1) == 0;
}

// After a GPU's prefill this is most of the wait, so every thread takes some pages.
bool AttentionMixer::store_kv(const KvPages::Table& pages, const KvSlab& slab) {
  const int first = slab.tokens.begin / kPageTokens;
  std::atomic<bool> finite = true;
  batch_.pool.run(ceil_div(slab.tokens.end, kPageTokens) - first, [&](int task, int /*thread*/) {
    const int begin = (first + task) * kPageTokens;
    const int end = std::min(begin + kPageTokens, slab.tokens.end);
    for (int at = std::max(begin, slab.tokens.begin); at < end; ++at) {
      if (!layout_.store(pages, slab.layer, at, slab.key(at), slab.value(at), slab.type))
        finite = false;
    }
  });
  return finite;
}

// The products share one input and one barrier.
void AttentionMixer::project(const AttentionSpec& spec, int layer) {
  const Weights::Layer& w = batch_.weights->layer(layer);
  Projector& projector = batch_.projector;
  const int rows = batch_.size();
  const int input = projector.add_input(batch_.normed(batch_.model.layers[layer].mixer_norm));
  projector.add(input, w.q, {q_.reshape(rows, spec.q_dim())});
  gate_.reshape(rows, spec.gated ? spec.q_dim() : 0);
  if (spec.gated) projector.add(input, w.gate, {gate_.data()});
  if (!spec.kv_from) {
    projector.add(input, w.k, {k_.reshape(rows, spec.kv_dim())});
    v_.reshape(rows, spec.kv_dim());
    if (!spec.v_from_k) projector.add(input, w.v, {v_.data()});
  }
  projector.run();
}

void AttentionMixer::rotate_and_store(const AttentionSpec& spec, int layer) {
  const AttentionWeights& w = batch_.model.layers[layer].attention;
  const Kernels& kernels = batch_.kernels;
  const float eps = batch_.spec.norm_eps;
  const int dim = spec.head_dim;
  const int turned = batch_.spec.ropes[spec.rope].dim();
  const auto run_row = [&](int row) {
    const auto rotate = [&](float* heads, int count, const std::vector<float>& norm) {
      for (float* head = heads; head < heads + count * dim; head += dim) {
        if (spec.qk_norm) kernels.rms_norm(head, norm.data(), dim, eps, head);
        kernels.rotate(head, angles(spec.rope, row), turned);
      }
    };
    rotate(q_.row(row), spec.heads, w.q_norm);
    if (spec.query_growth.gain != 0) {
      scale(q_.row(row), spec.query_growth.at(batch_.rows[row].position), spec.q_dim());
    }
    if (spec.kv_from) return;

    float* k = k_.row(row);
    float* v = v_.row(row);
    if (spec.v_from_k) std::copy_n(k, spec.kv_dim(), v);
    rotate(k, spec.kv_heads, w.k_norm);
    for (int at = 0; spec.v_norm && at < spec.kv_dim(); at += dim) {
      kernels.rms_norm(v + at, nullptr, dim, eps, v + at);
    }
    store(layer, row, k, v);
  };
  constexpr int kStep = 32;  // positions whose keys share a cache line
  batch_.for_each_row(run_row, kStep);
}

void AttentionMixer::store(int layer, int row, const float* key, const float* value) {
  const auto [segment, position, origin] = batch_.rows[row];
  const KvPages::Table& pages = layout_.table(*batch_.segments[segment].memory, layer);
  if (!layout_.store(pages, layer, position, key, value, DType::kF32)) kv_overflowed_[origin] = 1;
}

void AttentionMixer::attend(const AttentionSpec& spec, int layer, const Activations& queries,
                            Activations& out, int latent) {
  const std::vector<Batch::Row>& rows = batch_.rows;
  const std::vector<float>& sinks = batch_.model.layers[layer].attention.sinks;
  out.reshape(rows.size(), spec.q_dim());
  for (Buffer& scratch : scratch_) {
    scratch.fit<float>(attention_scratch_floats(layout_.value_stride(layer)));
  }
  // A KV head's queries go together unless that would leave threads without work.
  const int group = spec.group();
  const int cuts = std::max(batch_.pool.size() / (batch_.size() * spec.kv_heads), 1);
  const int heads = std::min(ceil_div(group, cuts), kAttentionRows);

  tasks_.clear();
  for (int end = batch_.size(); end > 0;) {  // from the back, so that the longest tasks come first
    int row = end - 1;
    const int segment = rows[row].segment;
    while (row > 0 && rows[row - 1].segment == segment &&
           (end - row + 1) * heads <= kAttentionRows) {
      --row;
    }
    for (int kv_head = 0; kv_head < spec.kv_heads; ++kv_head) {
      for (int head = 0; head < group; head += heads) {
        const int first = kv_head * group + head;
        tasks_.push_back({.queries = queries.row(row) + first * spec.head_dim,
                          .out = out.row(row) + first * spec.head_dim,
                          .stride = static_cast<std::size_t>(spec.q_dim()),
                          .positions = {rows[row].position, rows[end - 1].position + 1},
                          .heads = std::min(heads, group - head),
                          .head_dim = spec.head_dim,
                          .window = spec.window,
                          .scale = spec.scale(),
                          .sinks = spec.sinks ? &sinks[first] : nullptr,
                          .pages = &layout_.table(*batch_.segments[segment].memory, layer),
                          .keys_offset = layout_.keys_offset(layer, kv_head),
                          .values_offset = layout_.values_offset(layer, kv_head),
                          .value_stride = layout_.value_stride(layer),
                          .latent = latent,
                          .coded = layout_.is_coded()});
      }
    }
    end = row;
  }
  batch_.pool.run(static_cast<int>(tasks_.size()), [&](int task, int thread) {
    batch_.kernels.attend(tasks_[task], scratch_[thread].as<float>());
  });
}

}  // namespace pd::cpu

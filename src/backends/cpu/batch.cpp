#include "backends/cpu/batch.h"

namespace pd::cpu {
namespace {

// A row of a tied embedding brings up to 2 MiB of the file back in, beside the head's packed copy.
void release_embedding(Batch& batch) {
  constexpr int kKeptRows = 32;
  if (!batch.spec.tied_embeddings || !batch.weights->head().panels) return;
  if (++batch.unreleased < kKeptRows) return;
  batch.unreleased = 0;
  batch.model.embedding.release({0, batch.model.embedding.rows});
}

void embed_rows(Batch& batch, float* out) {
  const ModelSpec& spec = batch.spec;
  for (const Segment& segment : batch.segments) {
    for (const Token token : segment.tokens) {
      batch.model.embedding.read_row(token, out);
      release_embedding(batch);
      if (spec.embedding_norm)
        batch.kernels.rms_norm(out, nullptr, spec.hidden, spec.norm_eps, out);
      scale(out, spec.embedding_scale, spec.hidden);
      out += spec.hidden;
    }
  }
}

// Replaces a prediction head's embeddings by its input.
void join_rows(Batch& batch, const Model::Join& join) {
  const int width = batch.spec.hidden;
  const float eps = batch.spec.norm_eps;
  batch.embedded.reshape(batch.size(), 2 * width);
  for (const Segment& segment : batch.segments) {
    for (std::size_t i = 0; i < segment.positions.size(); ++i) {
      const int row = segment.first_row + static_cast<int>(i);
      float* both = batch.embedded.row(row);
      batch.kernels.rms_norm(batch.hidden.row(row), join.embedding_norm.data(), width, eps, both);
      batch.kernels.rms_norm(&segment.hidden[i * width], join.hidden_norm.data(), width, eps,
                             both + width);
    }
  }
  batch.projector.project({batch.embedded.data(), batch.size()}, batch.weights->join(),
                          {batch.hidden.data()});
}

}  // namespace

void copy_channels(const ConvSpec& spec, Range channels, const float* from, float* to) {
  for (int tap = 0; from && tap < spec.taps - 1; ++tap) {
    const int at = tap * spec.channels + channels.begin;
    std::copy_n(from + at, channels.size(), to + at);
  }
}

void scale(float* x, float factor, int size) {
  if (factor == 1) return;
  for (int i = 0; i < size; ++i) x[i] *= factor;
}

Batch::Batch(std::shared_ptr<const Weights> model_weights, const Kernels& chosen, int threads)
    : weights(std::move(model_weights)),
      model(weights->model()),
      spec(model.spec),
      kernels(chosen),
      pool(threads),
      projector(kernels, pool, spec.norm_eps) {}

void Batch::begin(std::span<const Segment> parts, bool embed) {
  projector.clear();  // The last pass may have run out of memory halfway.
  segments.assign(parts.begin(), parts.end());
  rows.clear();
  for (int segment = 0; segment < std::ssize(segments); ++segment) {
    const auto [first, end] = segments[segment].positions;
    segments[segment].first_row = size();
    for (int at = first; at < end; ++at) rows.push_back({segment, at, size()});
  }
  hidden.reshape(size(), spec.hidden);
  if (spec.layer_input) {
    embed_rows(*this, embedded.reshape(size(), spec.hidden));
    if (embed) std::copy(embedded.row(0), embedded.row(size()), hidden.data());
  } else if (embed) {
    embed_rows(*this, hidden.data());
    if (model.join) join_rows(*this, *model.join);
  }
}

void Batch::keep_output_rows(std::initializer_list<const Activations*> others) {
  int kept = 0;
  for (int row = 0; row < size(); ++row) {
    const Segment& segment = segments[rows[row].segment];
    if (rows[row].position < segment.positions.end - segment.outputs) continue;
    if (kept < row) {
      hidden.copy_row(row, kept);
      embedded.copy_row(row, kept);
      for (const Activations* other : others) other->copy_row(row, kept);
    }
    rows[kept++] = rows[row];
  }
  rows.resize(kept);
}

void Batch::add_normed(const Activations& branch, const std::vector<float>& norm, float eps) {
  for_each_row([&](int row) {
    kernels.rms_norm(branch.row(row), norm.data(), spec.hidden, eps, branch.row(row));
    kernels.add_scaled(hidden.row(row), branch.row(row), 1, spec.hidden);
  });
}

}  // namespace pd::cpu

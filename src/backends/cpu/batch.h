#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/projector.h"
#include "backends/cpu/weights.h"
#include "base/buffer.h"
#include "base/thread_pool.h"
#include "device/kv_pages.h"

namespace pd::cpu {

// One sequence's rows of a batch.
struct Segment {
  const KvPages::Sequence* memory = nullptr;
  Range positions;
  std::span<const Token> tokens;
  int outputs = 0;    // trailing positions that need logits
  int first_row = 0;  // Batch::begin sets it
  int draft = 0;      // as in Item, and likewise the next
  std::span<const float> hidden;

  // Calls body(rows, state, before) for each run of its rows that ends in a recurrent state. Unless
  // `before` is null, the body must first copy its share of the state from there.
  template <class Body>
  void for_each_run(int layer, const Body& body) const {
    const float* before = nullptr;
    for (Range run = {0, positions.size() - draft}; run.end <= positions.size();
         run = {run.end, run.end + 1}) {
      float* state = memory->state_at(layer, positions.begin + run.end);
      body(Range{first_row + run.begin, first_row + run.end}, state, before);
      before = state;
    }
  }
};

// [rows][width] floats, grown as needed.
class Activations {
 public:
  // The contents are lost.
  float* reshape(std::size_t rows, int width) {
    width_ = width;
    return buffer_.fit<float>(rows * width_);
  }
  float* data() const { return buffer_.as<float>(); }
  float* row(int index) const { return data() + index * width_; }
  void copy_row(int from, int to) const { std::copy_n(row(from), width_, row(to)); }

 private:
  Buffer buffer_;
  std::size_t width_ = 0;
};

// Copies some channels of a convolution's state, unless `from` is null.
void copy_channels(const ConvSpec& spec, Range channels, const float* from, float* to);
void scale(float* x, float factor, int size);
inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// What the stages of a forward pass share: the model, the threads and a ragged batch's rows.
struct Batch {
  struct Row {
    int segment = 0;
    int position = 0;
    int origin = 0;  // its index before any row was dropped
  };

  Batch(std::shared_ptr<const Weights> model_weights, const Kernels& chosen, int threads);

  // Sets the rows. If `embed`, their hidden state is their embedding; else the caller fills it.
  void begin(std::span<const Segment> parts, bool embed);
  // Drops the rows that need no logits, here and from `others`.
  void keep_output_rows(std::initializer_list<const Activations*> others);

  int size() const { return static_cast<int>(rows.size()); }
  Projector::Input normed(std::span<const float> norm) const {
    return {hidden.data(), size(), norm};
  }
  // hidden += norm(branch), which is overwritten.
  void add_normed(const Activations& branch, const std::vector<float>& norm, float eps);

  // Calls body(row) for each row on the pool, with `step` rows in a task.
  template <class Body>
  void for_each_row(const Body& body, int step = 8) {
    pool.run(ceil_div(size(), step), [&](int task, int /*thread*/) {
      for (int row = task * step; row < std::min((task + 1) * step, size()); ++row) body(row);
    });
  }

  // Calls body(segment, its first row, part) for so many parts of each segment, on the pool. No row
  // may have been dropped.
  template <class Body>
  void for_each_segment(int parts, const Body& body) {
    pool.run(static_cast<int>(segments.size()) * parts, [&](int task, int /*thread*/) {
      const Segment& segment = segments[task / parts];
      body(segment, segment.first_row, task % parts);
    });
  }

  std::shared_ptr<const Weights> weights;
  const Model& model;
  const ModelSpec& spec;
  Kernels kernels;
  ThreadPool pool;
  Projector projector;

  std::vector<Segment> segments;
  std::vector<Row> rows;
  Activations hidden;
  Activations embedded;  // kept only for the layers' own inputs, or a prediction head's
  int unreleased = 0;    // rows of the embedding that were read since its pages were given back
};

}  // namespace pd::cpu

#pragma once

#include <vector>

#include "backends/cpu/batch.h"
#include "backends/cpu/kv_layout.h"

namespace pd::cpu {

// A layer's attention, from the hidden state to the output matrix, on paged KV.
class AttentionMixer {
 public:
  explicit AttentionMixer(Batch& batch);

  void begin();  // after the batch's
  // With `outputs_only`, the rows that need no logits are dropped once their KV is stored.
  void run(const AttentionSpec& spec, int layer, bool outputs_only, Projector::Output out);

  // Whether all of a segment's KV so far has fitted f16.
  bool kv_is_finite(int segment) const;
  // Writes KV that another device computed. Returns false if a number is not finite in f16.
  bool store_kv(const KvPages::Table& pages, const KvSlab& slab);

  // The stages that latent attention shares. Threads may store different rows at once.
  const float* angles(int rope, int row) const {
    return angles_[rope].row(batch_.rows[row].origin);
  }
  void store(int layer, int row, const float* key, const float* value);
  // `out` takes the shape of `queries`. For `latent`, see Attention.
  void attend(const AttentionSpec& spec, int layer, const Activations& queries, Activations& out,
              int latent = 0);

 private:
  void project(const AttentionSpec& spec, int layer);
  void rotate_and_store(const AttentionSpec& spec, int layer);

  Batch& batch_;
  KvLayout layout_;
  std::vector<Activations> angles_;  // [ropes], by a row's origin
  std::vector<char> kv_overflowed_;  // by a row's origin
  Activations q_, k_, v_, gate_, attended_;
  std::vector<Attention> tasks_;
  std::vector<Buffer> scratch_;  // [threads]
};

}  // namespace pd::cpu

#pragma once

#include "backends/cuda/kv_layout.h"
#include "backends/cuda/pass.h"

namespace pd::cuda {

// Queues a layer's attention, up to its output matrix.
class AttentionLayers {
 public:
  explicit AttentionLayers(Pass& pass);

  const KvLayout& layout() const { return layout_; }
  // The Grids::context for `singles` rows of up to `longest` positions.
  int context_for(int singles, int longest) const;
  // Makes the lookup find the angles too.
  void want_angles(Lookup& lookup) const;

  // Returns [rows][Heads::q_width], of the pass's type.
  const void* run(const AttentionSpec& spec, int layer);

 private:
  int most_splits(const Heads& heads, int singles) const;

  Pass& pass_;
  KvLayout layout_;
  DeviceArray<float2> angles_;
  DeviceArray<float> projected_, partials_;
  DeviceArray<> queries_, attended_;
  DeviceArray<unsigned> arrivals_;
};

}  // namespace pd::cuda

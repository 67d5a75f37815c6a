#pragma once

#include <cstddef>
#include <set>
#include <vector>

#include "device/kv_slab.h"
#include "model/spec.h"

namespace pd {

// Positions in one page of KV. What leaves a window is given back in whole pages, on any device.
inline constexpr int kPageTokens = 64;

// Lengths of a sequence, from each of which it is to be able to go on.
using Positions = std::set<int>;

// The first position whose KV a layer keeps so as to go on from `position`. A window of 0 is all.
int first_kept(int window, int position);
// All that it keeps so as to go on from any of `held`, in order and with gaps between.
std::vector<Range> kept_ranges(int window, const Positions& held);

// The last of `sizes` for which `fits` holds, or else the first. It must hold up to some size only.
template <class Fits>
int most_that_fits(Range sizes, const Fits& fits) {
  while (sizes.size() > 1) {
    const int middle = sizes.begin + sizes.size() / 2;
    (fits(middle) ? sizes.begin : sizes.end) = middle;
  }
  return sizes.begin;
}

// What a model's layers keep of a sequence's past, and so where a sequence can go on from. Full
// attention keeps every position, a window the latest, and a recurrent layer one state.
class Retention {
 public:
  // Layers whose KV is given back together. One that reads another's KV is in that one's group, and
  // the widest window among them counts.
  struct Group {
    int window = 0;
    std::size_t position_bytes = 0;
    std::size_t slab_bytes = 0;  // of a position too
  };
  struct Layer {
    int width = 0;               // ModelSpec::kv_width
    std::size_t state_size = 0;  // ModelSpec::state_size
    int group = 0;               // 0 too for a layer without attention
    std::size_t position_bytes = 0;
  };

  Retention() = default;  // of full attention, with a byte for each position
  // Sizes follow ModelSpec::kv_type. `number_bytes` is for a device whose plain KV is not f16.
  explicit Retention(const ModelSpec& spec, std::size_t number_bytes = 2);

  const std::vector<Group>& groups() const { return groups_; }
  const std::vector<Layer>& layers() const { return layers_; }
  int window(int layer) const { return groups_[layers_[layer].group].window; }
  bool is_recurrent() const { return state_bytes_ > 0; }

  // Whether a sequence of this length has given nothing up, and so can go on from any position.
  bool keeps_all(int length) const;
  // The latest position, at or before `wanted`, that follows from what is kept for `held`.
  int latest(const Positions& held, int wanted) const;
  // The most positions for which KV of full attention alone is a start towards `position`.
  int full_attention_before(int position) const;

  // What is kept for `held`, leaving out all before `from`. KV counts in multiples of `granule`.
  std::size_t bytes(const Positions& held, int from = 0, int granule = 1) const;
  // The same on its way to another runner, where q8 is f16 again.
  std::size_t slab_bytes(const Positions& held, int from = 0) const;
  // For one position: in all layers, and in those without a window.
  std::size_t position_bytes() const;
  std::size_t full_position_bytes() const;
  std::size_t state_bytes() const { return state_bytes_; }
  // What windows hold beyond bytes({length}), if they are up to `lag` positions late to give back.
  std::size_t lag_bytes(int length, int lag) const;

  // The slabs, without their data, that take a layer through `tokens` with no more than is needed
  // to go on from each of `stops`. Unless a stop lies further on, the end of `tokens` is one too.
  std::vector<KvSlab> outline(int layer, Range tokens, Positions stops = {}) const;
  // Whether a slab has the shape of its layer, and whether it has all that `stops` need of it.
  bool fits(const KvSlab& slab) const;
  bool suffices(const KvSlab& slab, const Positions& stops) const;

 private:
  std::size_t bytes_by(std::size_t Group::* each, const Positions& held, int from,
                       int granule) const;

  std::vector<Group> groups_ = {{0, 1, 1}};
  std::vector<Layer> layers_;
  std::size_t state_bytes_ = 0;
};

}  // namespace pd

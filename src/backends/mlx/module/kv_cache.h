#pragma once

#include <memory>

#include "backends/mlx/module/arrays.h"
#include "backends/mlx/module/kv_coder.h"
#include "device/kv_slab.h"
#include "model/spec.h"

namespace pd::mlx {

// One layer's keys and values for one sequence, each [1, kv_heads, positions, head_dim]. Latent
// attention has only keys: its rows, as one head. With a coder it holds their codes and scales, and
// decodes what is read.
//
// MLX writes into an array's own memory if nothing else holds it, and into a copy otherwise. So a
// copy of this object shares the memory until one of the two is written to. Positions that a
// window has given back take no room: the runs of those that are held lie one after another.
class KvCache {
 public:
  static constexpr int kGrowth = 256;  // positions added at a time

  KvCache(const AttentionSpec& spec, DType type, std::shared_ptr<const KvCoder> coder = nullptr);
  KvCache(const LatentAttentionSpec& spec, DType type,
          std::shared_ptr<const KvCoder> coder = nullptr);

  mx::array keys(Range positions) const { return read(0, positions); }
  mx::array values(Range positions) const { return read(sides_ - 1, positions); }
  // What to evaluate for the writes so far to happen.
  std::vector<mx::array> arrays() const { return arrays_; }

  // `fresh` are the keys, and any values.
  void write(int start, const std::vector<mx::array>& fresh);
  void write(const KvSlab& slab);
  // Gives back the memory that `length` positions do not need.
  void shrink(int length);
  // Drops what lies outside `kept`, if that is at least `least` positions. Returns whether it did.
  bool keep_only(const std::vector<Range>& kept, int least);

  // The positions in a slab's layout, for `unpack` to copy out once it is computed.
  mx::array pack(Range positions) const;

 private:
  static constexpr int kPositionAxis = 2;

  KvCache(int sides, int heads, int dim, DType type, std::shared_ptr<const KvCoder> coder);

  bool is_latent() const { return sides_ == 1; }
  mx::array read(int side, Range positions) const;
  mx::array held(const mx::array& whole, Range positions) const {
    return part(whole, kPositionAxis, slots(positions));
  }
  Range slots(Range positions) const;  // which must lie in one run
  int cut_runs(int length);            // returns how many positions are left

  int sides_;  // the keys, and any values
  DType type_;
  std::shared_ptr<const KvCoder> coder_;
  std::vector<Range> runs_;
  std::vector<mx::array> arrays_;  // [sides], and then any scales likewise
};

KvSlab unpack(const mx::array& packed, int layer, Range positions, DType type);

}  // namespace pd::mlx

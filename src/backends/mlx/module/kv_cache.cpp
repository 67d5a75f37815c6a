#include "backends/mlx/module/kv_cache.h"

#include <mlx/transforms.h>

#include <cstring>

namespace pd::mlx {

KvCache::KvCache(const AttentionSpec& spec, DType type)
    : type_(type),
      keys_(mx::zeros({1, spec.kv_heads, 0, spec.head_dim}, dtype_of(type))),
      values_(keys_) {}

void KvCache::write(int start, const mx::array& keys, const mx::array& values) {
  const int end = start + keys.shape(kPositionAxis);
  const auto put = [&](mx::array& whole, const mx::array& fresh) {
    mx::Shape shape = whole.shape();
    if (const int room = shape[kPositionAxis]; room < end) {
      shape[kPositionAxis] = round_up(end, kGrowth) - room;
      const mx::array more = mx::zeros(shape, whole.dtype());
      whole = room == 0 ? more : mx::concatenate({whole, more}, kPositionAxis);
    }
    shape[kPositionAxis] = end;
    whole = mx::slice_update(whole, fresh, {0, 0, start, 0}, shape);
  };
  put(keys_, keys);
  put(values_, values);
}

void KvCache::write(const KvSlab& slab) {
  mx::array packed = allocate({2, slab.tokens.size(), keys_.shape(1), keys_.shape(3)}, type_);
  convert(slab.data.get(), slab.type, packed.data<void>(), type_, packed.size());
  packed = mx::swapaxes(packed, 1, 2);
  write(slab.tokens.begin, part(packed, 0, {0, 1}), part(packed, 0, {1, 2}));
}

void KvCache::shrink(int length) {
  const Range kept = {0, round_up(length, kGrowth)};
  if (kept.end >= keys_.shape(kPositionAxis)) return;
  keys_ = mx::contiguous(keys(kept));
  values_ = mx::contiguous(values(kept));
}

mx::array KvCache::pack(Range positions) const {
  return mx::contiguous(mx::concatenate(
      {mx::swapaxes(keys(positions), 1, 2), mx::swapaxes(values(positions), 1, 2)}, 0));
}

KvSlab unpack(const mx::array& packed, int layer, Range positions, DType type) {
  mx::eval(packed);
  KvSlab slab = KvSlab::allocate(layer, positions, type, packed.shape(2) * packed.shape(3));
  std::memcpy(slab.data.get(), packed.data<std::byte>(), slab.bytes());
  return slab;
}

}  // namespace pd::mlx

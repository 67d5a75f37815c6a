#include "backends/mlx/module/kv_cache.h"

#include <mlx/transforms.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace pd::mlx {

KvCache::KvCache(const AttentionSpec& spec, DType type)
    : type_(type),
      keys_(mx::zeros({1, spec.kv_heads, 0, spec.head_dim}, dtype_of(type))),
      values_(keys_) {}

Range KvCache::slots(Range positions) const {
  int first = 0;
  for (const Range run : runs_) {
    if (run.begin <= positions.begin && positions.end <= run.end) {
      return {first + positions.begin - run.begin, first + positions.end - run.begin};
    }
    first += run.size();
  }
  fail("the KV of positions [{}, {}) is not held", positions.begin, positions.end);
}

int KvCache::cut_runs(int length) {
  std::erase_if(runs_, [&](Range run) { return run.begin >= length; });
  if (runs_.empty()) return 0;
  runs_.back().end = std::min(runs_.back().end, length);
  return slots(runs_.back()).end;
}

void KvCache::write(int start, const mx::array& keys, const mx::array& values) {
  const int first = cut_runs(start);
  const int end = first + keys.shape(kPositionAxis);
  if (runs_.empty() || runs_.back().end < start) runs_.push_back({start, start});
  runs_.back().end += end - first;
  const auto put = [&](mx::array& whole, const mx::array& fresh) {
    mx::Shape shape = whole.shape();
    if (const int room = shape[kPositionAxis]; room < end) {
      shape[kPositionAxis] = round_up(end, kGrowth) - room;
      const mx::array more = mx::zeros(shape, whole.dtype());
      whole = room == 0 ? more : mx::concatenate({whole, more}, kPositionAxis);
    }
    shape[kPositionAxis] = end;
    whole = mx::slice_update(whole, fresh, {0, 0, first, 0}, shape);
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
  const Range kept = {0, round_up(cut_runs(length), kGrowth)};
  if (kept.end >= keys_.shape(kPositionAxis)) return;
  keys_ = mx::contiguous(part(keys_, kPositionAxis, kept));
  values_ = mx::contiguous(part(values_, kPositionAxis, kept));
}

bool KvCache::keep_only(const std::vector<Range>& kept, int least) {
  std::vector<Range> runs;
  int dropped = 0;
  for (const Range run : runs_) {
    dropped += run.size();
    for (const Range wanted : kept) {
      const Range both = {std::max(run.begin, wanted.begin), std::min(run.end, wanted.end)};
      if (!both.empty()) dropped -= runs.emplace_back(both).size();
    }
  }
  if (dropped < least) return false;
  for (mx::array* whole : {&keys_, &values_}) {
    mx::Shape shape = whole->shape();
    shape[kPositionAxis] = 0;
    std::vector<mx::array> parts = {mx::zeros(shape, whole->dtype())};
    for (const Range run : runs) parts.push_back(part(*whole, kPositionAxis, slots(run)));
    *whole = mx::concatenate(std::move(parts), kPositionAxis);
  }
  runs_ = std::move(runs);
  return true;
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

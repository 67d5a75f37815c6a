#include "backends/mlx/module/kv_cache.h"

#include <mlx/transforms.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "device/kv_q8.h"

namespace pd::mlx {

KvCache::KvCache(int sides, int heads, int dim, DType type, std::shared_ptr<const KvCoder> coder)
    : sides_(sides),
      type_(type),
      coder_(std::move(coder)),
      arrays_(sides, mx::zeros({1, heads, 0, dim}, coder_ ? mx::int8 : dtype_of(type))) {
  if (coder_)
    arrays_.insert(arrays_.end(), sides, mx::zeros({1, heads, 0, q8::blocks_in(dim)}, mx::uint8));
}

KvCache::KvCache(const AttentionSpec& spec, DType type, std::shared_ptr<const KvCoder> coder)
    : KvCache(2, spec.kv_heads, spec.head_dim, type, std::move(coder)) {}

KvCache::KvCache(const LatentAttentionSpec& spec, DType type, std::shared_ptr<const KvCoder> coder)
    : KvCache(1, 1, spec.row_dim(), type, std::move(coder)) {}

mx::array KvCache::read(int side, Range positions) const {
  const mx::array stored = held(arrays_[side], positions);
  return coder_ ? coder_->decode({stored, held(arrays_[sides_ + side], positions)}) : stored;
}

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

void KvCache::write(int start, const std::vector<mx::array>& fresh) {
  const int first = cut_runs(start);
  const int end = first + fresh.front().shape(kPositionAxis);
  if (runs_.empty() || runs_.back().end < start) runs_.push_back({start, start});
  runs_.back().end += end - first;
  std::vector<mx::array> stored = fresh;
  for (int side = 0; coder_ && side < sides_; ++side) {
    const auto [codes, scales] = coder_->encode(fresh[side]);
    stored[side] = codes;
    stored.push_back(scales);
  }
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    mx::array& whole = arrays_[i];
    mx::Shape shape = whole.shape();
    if (const int room = shape[kPositionAxis]; room < end) {
      shape[kPositionAxis] = round_up(end, kGrowth) - room;
      const mx::array more = mx::zeros(shape, whole.dtype());
      whole = room == 0 ? more : mx::concatenate({whole, more}, kPositionAxis);
    }
    shape[kPositionAxis] = end;
    whole = mx::slice_update(whole, stored[i], {0, 0, first, 0}, shape);
  }
}

void KvCache::write(const KvSlab& slab) {
  const int count = slab.tokens.size();
  const int heads = arrays_.front().shape(1);
  mx::array packed = allocate({2, count, heads, slab.width / heads}, type_);
  convert(slab.data.get(), slab.type, packed.data<void>(), type_, packed.size());
  if (is_latent()) {
    write(slab.tokens.begin, {mx::reshape(mx::swapaxes(packed, 0, 1), {1, 1, count, -1})});
  } else {
    packed = mx::swapaxes(packed, 1, 2);
    write(slab.tokens.begin, {part(packed, 0, {0, 1}), part(packed, 0, {1, 2})});
  }
}

void KvCache::shrink(int length) {
  const Range kept = {0, round_up(cut_runs(length), kGrowth)};
  if (kept.end >= arrays_.front().shape(kPositionAxis)) return;
  for (mx::array& whole : arrays_) whole = mx::contiguous(part(whole, kPositionAxis, kept));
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
  for (mx::array& whole : arrays_) {
    mx::Shape shape = whole.shape();
    shape[kPositionAxis] = 0;
    std::vector<mx::array> parts = {mx::zeros(shape, whole.dtype())};
    for (const Range run : runs) parts.push_back(held(whole, run));
    whole = mx::concatenate(std::move(parts), kPositionAxis);
  }
  runs_ = std::move(runs);
  return true;
}

mx::array KvCache::pack(Range positions) const {
  if (is_latent()) {
    // Joining the halves copies them. A view of one position would hold on to the whole cache.
    return mx::concatenate(mx::split(mx::swapaxes(keys(positions), 1, 2), 2, 3), 0);
  }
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

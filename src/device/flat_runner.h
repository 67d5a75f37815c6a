#pragma once

#include <algorithm>
#include <map>
#include <span>

#include "device/flat_kv.h"
#include "device/progress.h"

namespace pd {

// The part of a runner that is the same wherever each sequence's KV is plain arrays on the host.
template <class Number, DType kType>
class FlatRunner : public Runner {
 public:
  Capacity capacity() const final { return progress_.capacity(); }
  std::size_t free_kv_bytes() const final {
    return free_positions_ * spec_.position_bytes(sizeof(Number));
  }

  void open(SeqId seq, std::optional<Prefix> from) final {
    progress_.open(seq, from);
    std::vector<FlatKv<Number>>& kv = sequences_[seq].kv;
    kv.resize(spec_.layer_count());
    for (int layer = 0; from && layer < spec_.layer_count(); ++layer) {
      const FlatKv<Number>& source = kv_of(from->seq)[layer];
      const std::size_t count = offset(layer, from->length);
      kv[layer].keys.assign(source.keys.data(), source.keys.data() + count);
      kv[layer].values.assign(source.values.data(), source.values.data() + count);
    }
  }

  // A prefix is charged for when the sequence first grows, so that open cannot run out.
  bool reserve(SeqId seq, int length) final {
    if (length <= progress_.length(seq)) return true;
    int& reserved = sequences_.at(seq).reserved;
    const std::size_t more = std::max(length - reserved, 0);
    if (more > free_positions_) return false;
    free_positions_ -= more;
    reserved += static_cast<int>(more);
    return true;
  }

  int length(SeqId seq) const final { return progress_.length(seq); }

  void truncate(SeqId seq, int length) final {
    progress_.truncate(seq, length);
    Sequence& sequence = sequences_.at(seq);
    for (int layer = 0; layer < spec_.layer_count(); ++layer) resize(seq, layer, length);
    free_positions_ += std::max(sequence.reserved - length, 0);
    sequence.reserved = std::min(sequence.reserved, length);
    forget(seq);
  }

  void close(SeqId seq) final {
    if (const auto closed = sequences_.extract(seq)) free_positions_ += closed.mapped().reserved;
    progress_.close(seq);
    forget(seq);
  }

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    progress_.check_export(seq, tokens);
    if (tokens.empty()) return;
    for (int layer = 0; layer < spec_.layer_count(); ++layer) sink(slab_of(seq, layer, tokens));
  }

  bool import_kv(SeqId seq, const KvSlab& slab) final {
    progress_.check_import(seq, slab);
    const auto [begin, end] = slab.tokens;
    if (!reserve(seq, end)) return false;
    resize(seq, slab.layer, end);
    if (slab.width > 0) {
      FlatKv<Number>& kv = kv_of(seq)[slab.layer];
      const std::size_t first = offset(slab.layer, begin);
      const std::size_t count = offset(slab.layer, end - begin);
      convert(slab.key(begin), slab.type, &kv.keys[first], kType, count);
      convert(slab.value(begin), slab.type, &kv.values[first], kType, count);
    }
    progress_.advance(seq, slab);
    return true;
  }

 protected:
  // `fit` says what the runner can take, given how many positions `kv_bytes` hold.
  template <class Fit>
  FlatRunner(const ModelSpec& spec, std::size_t kv_bytes, const Fit& fit)
      : spec_(spec),
        free_positions_(kv_bytes / spec.position_bytes(sizeof(Number))),
        progress_(spec_, fit(free_positions_)) {}

  const ModelSpec& spec() const { return spec_; }
  Progress& progress() { return progress_; }
  std::span<FlatKv<Number>> kv_of(SeqId seq) { return sequences_.at(seq).kv; }  // [layers]

  KvSlab slab_of(SeqId seq, int layer, Range tokens) {
    const FlatKv<Number>& kv = kv_of(seq)[layer];
    KvSlab slab = KvSlab::allocate(layer, tokens, kType, spec_.kv_width(layer));
    if (slab.width == 0) return slab;
    const std::size_t first = offset(layer, tokens.begin);
    const std::size_t count = offset(layer, tokens.size());
    convert(&kv.keys[first], kType, slab.key(tokens.begin), kType, count);
    convert(&kv.values[first], kType, slab.value(tokens.begin), kType, count);
    return slab;
  }

  // Drops the sequence's last sample and its hidden states.
  virtual void forget(SeqId seq) = 0;

 private:
  struct Sequence {
    std::vector<FlatKv<Number>> kv;
    int reserved = 0;
  };

  std::size_t offset(int layer, int position) const {
    return static_cast<std::size_t>(position) * spec_.kv_width(layer);
  }
  void resize(SeqId seq, int layer, int positions) {
    kv_of(seq)[layer].keys.resize(offset(layer, positions));
    kv_of(seq)[layer].values.resize(offset(layer, positions));
  }

  ModelSpec spec_;
  std::size_t free_positions_;
  Progress progress_;
  std::map<SeqId, Sequence> sequences_;
};

}  // namespace pd

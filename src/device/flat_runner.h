#pragma once

#include <algorithm>
#include <map>
#include <span>

#include "device/flat_kv.h"
#include "device/progress.h"
#include "device/snapshots.h"

namespace pd {

// The part of a runner that is the same wherever each sequence's KV is plain arrays on the host.
// Those have room for every position, even one that has left its window.
template <class Number, DType kType>
class FlatRunner : public Runner {
 public:
  Capacity capacity() const final { return progress_.capacity(); }
  std::size_t free_kv_bytes() const final { return free_bytes_; }

  void open(SeqId seq, std::optional<Prefix> from) final {
    progress_.open(seq, from);
    Sequence& sequence = sequences_[seq];
    std::vector<FlatKv<Number>>& kv = sequence.kv;
    kv.resize(spec_.layer_count());
    if (from && !from->only_full_attention) sequence.states = sequences_.at(from->seq).states;
    sequence.states.resize(spec_.layer_count());
    rewind_states(seq);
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
    Sequence& sequence = sequences_.at(seq);
    const int positions = std::max(length, sequence.reserved);
    const std::size_t bytes = bytes_for(seq, positions);
    if (bytes > free_bytes_ + sequence.charged) return false;
    charge(sequence, positions, bytes);
    return true;
  }

  int length(SeqId seq) const final { return progress_.length(seq); }

  void set_checkpoints(SeqId seq, const Positions& positions) final {
    progress_.set_checkpoints(seq, positions);
    for (Snapshots<State>& states : sequences_.at(seq).states)
      states.thin(progress_.checkpoints(seq));
  }
  int resumable(SeqId seq, int wanted) const final { return progress_.resumable(seq, wanted); }

  void truncate(SeqId seq, int length) final {
    progress_.truncate(seq, length);
    Sequence& sequence = sequences_.at(seq);
    for (int layer = 0; layer < spec_.layer_count(); ++layer) resize(seq, layer, length);
    rewind_states(seq);
    const int positions = std::min(sequence.reserved, length);
    charge(sequence, positions, std::min(sequence.charged, bytes_for(seq, positions)));
    forget(seq);
  }

  void close(SeqId seq) final {
    if (const auto closed = sequences_.extract(seq)) free_bytes_ += closed.mapped().charged;
    progress_.close(seq);
    forget(seq);
  }

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    for (const KvSlab& outline : progress_.outline_export(seq, tokens)) sink(filled(seq, outline));
  }

  bool import_kv(SeqId seq, const KvSlab& slab) final {
    progress_.check_import(seq, slab);
    const auto [begin, end] = slab.tokens;
    if (!reserve(seq, end)) return false;
    resize(seq, slab.layer, end);
    FlatKv<Number>& kv = kv_of(seq)[slab.layer];
    if (slab.state_size > 0) {
      kv.state.assign(slab.state(), slab.state() + slab.state_size);
      save_state(seq, slab.layer, end);
    } else if (slab.width > 0) {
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
        free_bytes_(positions_in(kv_bytes) * position_bytes() + spec_.state_bytes()),
        progress_(spec_, fit(positions_in(kv_bytes))) {}

  const ModelSpec& spec() const { return spec_; }
  Progress& progress() { return progress_; }
  std::span<FlatKv<Number>> kv_of(SeqId seq) { return sequences_.at(seq).kv; }  // [layers]

  // Call it when an item has been through a layer. It feeds the tee.
  void finish_layer(const Item& item, int layer) {
    if (spec_.state_size(layer) > 0) save_state(item.seq, layer, item.end());
    for (const KvSlab& outline : progress_.outline_tee(item, layer)) {
      item.tee(filled(item.seq, outline));
    }
  }

  // Drops the sequence's last sample and its hidden states.
  virtual void forget(SeqId seq) = 0;

 private:
  using State = std::shared_ptr<const std::vector<float>>;
  struct Sequence {
    std::vector<FlatKv<Number>> kv;
    std::vector<Snapshots<State>> states;  // [layers]
    int reserved = 0;
    std::size_t charged = 0;
  };

  std::size_t position_bytes() const { return spec_.position_bytes(sizeof(Number)); }
  std::size_t positions_in(std::size_t bytes) const {
    return (bytes - std::min(bytes, spec_.state_bytes())) / position_bytes();
  }
  std::size_t bytes_for(SeqId seq, int positions) const {
    const Positions& checkpoints = progress_.checkpoints(seq);
    const auto passed = std::distance(checkpoints.begin(), checkpoints.lower_bound(positions));
    return positions * position_bytes() + (passed + (positions > 0)) * spec_.state_bytes();
  }
  void charge(Sequence& sequence, int positions, std::size_t bytes) {
    free_bytes_ = free_bytes_ + sequence.charged - bytes;
    sequence.reserved = positions;
    sequence.charged = bytes;
  }

  void save_state(SeqId seq, int layer, int position) {
    Snapshots<State>& states = sequences_.at(seq).states[layer];
    states.add(position, std::make_shared<std::vector<float>>(kv_of(seq)[layer].state));
    states.thin(progress_.checkpoints(seq));
  }
  void rewind_states(SeqId seq) {
    for (int layer = 0; layer < spec_.layer_count(); ++layer) {
      Snapshots<State>& states = sequences_.at(seq).states[layer];
      states.truncate(progress_.length(seq));
      kv_of(seq)[layer].state =
          states.empty() ? std::vector<float>(spec_.state_size(layer)) : *states.newest();
    }
  }

  KvSlab filled(SeqId seq, const KvSlab& outline) {
    const KvSlab slab = outline.allocated(kType);
    const auto [begin, end] = slab.tokens;
    if (slab.state_size > 0) {
      std::ranges::copy(*sequences_.at(seq).states[slab.layer].at(end), slab.state());
    } else if (slab.width > 0) {
      const FlatKv<Number>& kv = kv_of(seq)[slab.layer];
      const std::size_t first = offset(slab.layer, begin);
      const std::size_t count = offset(slab.layer, end - begin);
      convert(&kv.keys[first], kType, slab.key(begin), kType, count);
      convert(&kv.values[first], kType, slab.value(begin), kType, count);
    }
    return slab;
  }

  std::size_t offset(int layer, int position) const {
    return static_cast<std::size_t>(position) * spec_.kv_width(layer);
  }
  void resize(SeqId seq, int layer, int positions) {
    kv_of(seq)[layer].keys.resize(offset(layer, positions));
    kv_of(seq)[layer].values.resize(offset(layer, positions));
  }

  ModelSpec spec_;
  std::size_t free_bytes_;
  Progress progress_;
  std::map<SeqId, Sequence> sequences_;
};

}  // namespace pd

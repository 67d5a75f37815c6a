#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "device/runner.h"
#include "device/snapshots.h"

namespace pd {

// A device's memory, as KvPages needs it. Blocks come in a few sizes: a page for each group of
// layers, and a recurrent layer's state. All four functions take effect in order with the steps.
class KvMemory {
 public:
  virtual ~KvMemory() = default;
  virtual std::byte* allocate(std::size_t bytes) = 0;  // null if the device has no more
  virtual void free(std::byte* block, std::size_t bytes) = 0;
  virtual void copy(const std::byte* from, std::byte* to, std::size_t bytes) = 0;
  virtual void zero(std::byte* block, std::size_t bytes) = 0;
};

// The pages and recurrent states of a runner's sequences. Both are reference-counted: a sequence
// shares those of its prefix, and gets a copy of one only when it is about to write there.
class KvPages {
 public:
  using Block = std::shared_ptr<std::byte>;
  // A page holds kPageTokens positions for every layer of one Retention::Group, in the device's own
  // layout. One that no window reaches any more is null.
  using Table = std::vector<Block>;

  struct Sequence {
    std::vector<Table> tables;             // [groups]
    std::vector<Snapshots<Block>> states;  // [layers]

    // What an admitted item reads and then overwrites: ModelSpec::state_size numbers.
    float* state(int layer) const { return reinterpret_cast<float*>(states[layer].newest().get()); }
    // With a draft, that is the one at the first guess. Each guess then has its own to be written.
    float* state_at(int layer, int position) const {
      return reinterpret_cast<float*>(states[layer].at(position).get());
    }
  };

  // `memory` must outlive this. `page_bytes` is [groups].
  KvPages(KvMemory& memory, Retention retention, std::vector<std::size_t> page_bytes,
          std::size_t budget);
  KvPages(const KvPages&) = delete;
  KvPages& operator=(const KvPages&) = delete;

  std::size_t free_bytes() const { return free_bytes_; }
  // The longest sequence that the free memory would hold alone, in steps of this size.
  int positions_that_fit(int step_tokens) const;
  const Sequence& of(SeqId seq) const { return sequences_.at(seq); }

  void open(SeqId seq, std::optional<Prefix> from);
  void truncate(SeqId seq, int length);
  void close(SeqId seq);

  // These four return false, and change nothing, if there is no room. Two set memory aside, and the
  // others make writable what an item or a slab will write.
  bool reserve(SeqId seq, Range positions, const Positions& checkpoints);
  bool reserve(const Item& item, Range layers, const Positions& checkpoints);
  bool prepare(const Item& item, Range layers, const Positions& checkpoints);
  bool prepare(SeqId seq, const KvSlab& slab, const Positions& checkpoints);
  // Frees what the sequence needs neither at `length` and beyond, nor for a checkpoint.
  void give_back(SeqId seq, int length, const Positions& checkpoints);

 private:
  using Counts = std::map<std::size_t, std::size_t>;  // of blocks, by their size

  std::size_t state_bytes(int layer) const;
  bool stock(SeqId seq, const Counts& wanted);
  Block take(SeqId seq, std::size_t bytes);
  Counts lacking(SeqId seq, Range positions, Range groups, Range recurrent_layers,
                 const Positions& checkpoints, int draft) const;
  bool make_writable(SeqId seq, Range positions, Range groups, Range recurrent_layers,
                     const Positions& checkpoints, bool keeps_contents, int draft = 0);

  KvMemory& memory_;
  Retention retention_;
  std::vector<std::size_t> page_bytes_;
  std::size_t free_bytes_;
  std::map<SeqId, Sequence> sequences_;
  std::map<SeqId, std::map<std::size_t, std::vector<Block>>> spares_;  // set aside, by their size
};

}  // namespace pd

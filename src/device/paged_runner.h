#pragma once

#include <memory>

#include "device/backend.h"
#include "device/kv_pages.h"
#include "device/progress.h"

namespace pd {

// The part of a runner that is the same on every device with paged KV: sequences, their pages and
// their recurrent states.
class PagedRunner : public Runner {
 public:
  Capacity capacity() const final { return progress_.capacity(); }
  std::size_t free_kv_bytes() const final { return pages_.free_bytes(); }

  void open(SeqId seq, std::optional<Prefix> from) final;
  bool reserve(SeqId seq, int length) final;
  bool reserve_for(const Item& item, Range layers) final {
    return pages_.reserve(item, layers, progress_.checkpoints(item.seq));
  }
  int length(SeqId seq) const final { return progress_.length(seq); }
  void set_checkpoints(SeqId seq, const Positions& positions) final;
  int resumable(SeqId seq, int wanted) const final { return progress_.resumable(seq, wanted); }
  void truncate(SeqId seq, int length) final;
  void close(SeqId seq) final;

  void submit(Step step) final;
  void export_kv(SeqId seq, Range tokens, const KvSink& sink) final;
  bool import_kv(SeqId seq, const KvSlab& slab) final;

 protected:
  // `page_bytes` has a size for each of Retention::groups. `spare_bytes` and `step_tokens` apply
  // where `options` leave them open.
  PagedRunner(std::shared_ptr<const Model> model, const RunnerOptions& options,
              std::unique_ptr<KvMemory> memory, std::vector<std::size_t> page_bytes,
              std::size_t spare_bytes, int step_tokens, const Capacity::Drafts& drafts = {},
              const Capacity::Streaming& streaming = {});

  const Model& model() const { return *model_; }
  const Retention& retention() const { return progress_.retention(); }
  const KvPages::Sequence& memory_of(SeqId seq) const { return pages_.of(seq); }
  // Where a slab's state is read from or written to.
  std::byte* state_for(SeqId seq, const KvSlab& slab) const {
    return memory_of(seq).states[slab.layer].at(slab.tokens.end).get();
  }

  // What an item's tee is to get of a layer, without the data; nothing if it has no tee.
  std::vector<KvSlab> outline_tee(const Item& item, int layer) const {
    return progress_.outline_tee(item, layer);
  }
  void feed_tee(const Item& item, int layer);  // with read_kv, so for a device that has finished

  // Runs or queues the items that passed their checks, which have their pages and states. `results`
  // has a place for those and the others, as merge_results takes it. Pages that leave a window are
  // freed as soon as this returns.
  virtual void launch(Step step, std::vector<ItemResult> results) = 0;
  // These two are never called for a blank slab. The first gives `outline` with its data.
  virtual KvSlab read_kv(SeqId seq, const KvSlab& outline) = 0;
  virtual void write_kv(SeqId seq, const KvSlab& slab) = 0;
  // Drops the sequence's last sample and its hidden states.
  virtual void forget(SeqId seq) = 0;

 private:
  KvSlab filled(SeqId seq, const KvSlab& outline);
  void give_back(SeqId seq);

  std::shared_ptr<const Model> model_;
  std::unique_ptr<KvMemory> memory_;
  KvPages pages_;
  Progress progress_;
};

}  // namespace pd

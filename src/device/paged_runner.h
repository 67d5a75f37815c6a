#pragma once

#include <memory>

#include "device/backend.h"
#include "device/kv_pages.h"
#include "device/progress.h"

namespace pd {

// The part of a runner that is the same on every device with paged KV: sequences and their pages.
class PagedRunner : public Runner {
 public:
  Capacity capacity() const final { return progress_.capacity(); }
  std::size_t free_kv_bytes() const final { return pages_.free_pages() * memory_->page_bytes(); }

  void open(SeqId seq, std::optional<Prefix> from) final;
  bool reserve(SeqId seq, int length) final;
  int length(SeqId seq) const final { return progress_.length(seq); }
  void truncate(SeqId seq, int length) final;
  void close(SeqId seq) final;

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) final;
  bool import_kv(SeqId seq, const KvSlab& slab) final;

 protected:
  // `spare_bytes` and `step_tokens` apply where `options` leave them open.
  PagedRunner(std::shared_ptr<const Model> model, const RunnerOptions& options,
              std::unique_ptr<PageMemory> memory, std::size_t spare_bytes, int step_tokens);

  const Model& model() const { return *model_; }
  const KvPages::Table& table(SeqId seq) const { return pages_.table(seq); }

  // Checks a step. The items that come back ok have their pages, and must now be run.
  std::vector<ItemResult> admit(const Step& step);

  // For a tee, of any layer.
  KvSlab slab_of(SeqId seq, int layer, Range tokens);

  // These two are called only for a layer that keeps KV.
  virtual KvSlab read_kv(SeqId seq, int layer, Range tokens) = 0;
  virtual void write_kv(SeqId seq, const KvSlab& slab) = 0;
  // Drops the sequence's last sample and its hidden states.
  virtual void forget(SeqId seq) = 0;

 private:
  std::shared_ptr<const Model> model_;
  std::unique_ptr<PageMemory> memory_;
  KvPages pages_;
  Progress progress_;
};

}  // namespace pd

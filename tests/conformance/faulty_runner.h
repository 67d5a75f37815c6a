#pragma once

#include <memory>

#include "base/error.h"
#include "device/runner.h"

namespace pd::test {

// A real runner that goes wrong midway: from the KV of its second layer on.
class FaultyRunner : public Runner {
 public:
  enum class Fault { kNone, kLosesKv, kFails };

  FaultyRunner(std::unique_ptr<Runner> real, Fault fault) : real_(std::move(real)), fault_(fault) {}

  void submit(Step step) override {
    for (Item& item : step.items) {
      item.tee = [this, tee = item.tee](KvSlab slab) {
        struck_ |= fault_ != Fault::kNone && slab.layer == 1;
        if (tee && !(fault_ == Fault::kLosesKv && slab.layer == 1)) tee(std::move(slab));
      };
    }
    real_->submit(std::move(step));
  }

  std::vector<ItemResult> collect() override {
    std::vector<ItemResult> results = real_->collect();
    if (struck_ && fault_ == Fault::kFails) fail("the device caught fire");
    return results;
  }

  Capacity capacity() const override { return real_->capacity(); }
  std::size_t free_kv_bytes() const override { return real_->free_kv_bytes(); }
  void open(SeqId seq, std::optional<Prefix> from) override { real_->open(seq, from); }
  bool reserve(SeqId seq, int length) override { return real_->reserve(seq, length); }
  int length(SeqId seq) const override { return real_->length(seq); }
  void set_checkpoints(SeqId seq, const Positions& positions) override {
    real_->set_checkpoints(seq, positions);
  }
  int resumable(SeqId seq, int wanted) const override { return real_->resumable(seq, wanted); }
  void truncate(SeqId seq, int length) override { real_->truncate(seq, length); }
  void close(SeqId seq) override { real_->close(seq); }
  bool finished() override { return real_->finished(); }
  int overtaken() const override { return real_->overtaken(); }
  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    real_->export_kv(seq, tokens, sink);
  }
  bool import_kv(SeqId seq, const KvSlab& slab) override { return real_->import_kv(seq, slab); }

 private:
  std::unique_ptr<Runner> real_;
  Fault fault_;
  bool struck_ = false;
};

}  // namespace pd::test

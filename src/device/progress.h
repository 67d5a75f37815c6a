#pragma once

#include <map>
#include <vector>

#include "device/runner.h"
#include "model/spec.h"

namespace pd {

// How far each layer of each sequence has got. Every runner keeps one, so that all enforce the
// contract of Runner alike. Functions throw Error for a call that breaks it.
class Progress {
 public:
  Progress(const ModelSpec& spec, Capacity capacity)
      : spec_(spec), retention_(spec), capacity_(capacity) {}

  const Capacity& capacity() const { return capacity_; }
  const Retention& retention() const { return retention_; }

  void open(SeqId seq, std::optional<Prefix> from);
  int length(SeqId seq) const;
  // With the places before the guesses of its last item.
  const Positions& checkpoints(SeqId seq) const { return find(seq).held; }
  void set_checkpoints(SeqId seq, const Positions& positions);
  int resumable(SeqId seq, int wanted) const;
  void truncate(SeqId seq, int length);
  void close(SeqId seq) { sequences_.erase(seq); }

  // Faults of the step as a whole throw. An item's own fault is its result; the others are ok.
  std::vector<ItemResult> check(const Step& step) const;
  void advance(const Item& item, Range layers);

  // The slabs to send, without their data.
  std::vector<KvSlab> outline_export(SeqId seq, Range tokens) const;
  std::vector<KvSlab> outline_tee(const Item& item, int layer) const;

  void check_import(SeqId seq, const KvSlab& slab) const;
  void advance(SeqId seq, const KvSlab& slab);

 private:
  struct Paused {
    int end = 0;
    int next_layer = 0;
  };
  struct Sequence {
    std::vector<int> filled;       // [layers]
    std::vector<int> lacks_until;  // [layers]: where its last gap ends; 0 once a state has come
    Positions checkpoints;
    Range guesses;
    Positions held;                // both of those
    std::map<int, Paused> paused;  // items between two layer ranges, by their start
    int sampled_at = -1;           // the position that the last sample is for
  };

  static void hold(Sequence& sequence, Range guesses);
  const Sequence& find(SeqId seq) const;
  bool can_go_on(const Sequence& sequence, int layer, int position) const;
  void check_held(SeqId seq, Range tokens) const;
  void check_resumable(SeqId seq, int position) const;
  std::string fault(const Item& item, Range layers) const;

  const ModelSpec& spec_;
  Retention retention_;
  Capacity capacity_;
  std::map<SeqId, Sequence> sequences_;
};

}  // namespace pd

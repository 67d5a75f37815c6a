#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/types.h"
#include "device/kv_slab.h"
#include "device/retention.h"
#include "device/sampling.h"

namespace pd {

using SeqId = std::uint64_t;

// The first `length` positions of an open sequence.
struct Prefix {
  SeqId seq = 0;
  int length = 0;
  // Without the states and windows, so of any length. Imports must then bring those.
  bool only_full_attention = false;
};

// Names work that another machine has already begun on a prompt. Dropping the last copy lets it go.
using Ticket = std::shared_ptr<const std::string>;

// One sequence's part of a step: consecutive tokens, from position `start`.
struct Item {
  SeqId seq = 0;
  int start = 0;
  // Empty means one token: the last that this runner sampled for the sequence, which may still be
  // on its way. That lets a step be queued before the one ahead of it has been read.
  std::vector<Token> tokens;

  int outputs = 0;  // how many trailing positions get logits and a sample; 0 for a prefill chunk
  Sampling sampling;
  std::vector<Token> history;  // the tokens before `start`, for a repeat penalty or see holds_kv
  bool want_logits = false;
  LogitEdits edits;  // the same for each output

  KvSink tee;  // if set, gets each layer's new KV as that layer finishes
  // Where the tee's reader must be able to go on from, as for Retention::outline. It gets no more
  // than that needs. With recurrent layers, none may lie within the item (but see holds_kv).
  Positions tee_stops;
  bool by_layer = false;  // the rest of its prompt goes through these layers before any goes on
  // For a runner that holds no KV: work that has begun, and which part of the other machine's cache
  // the item may use.
  Ticket ticket;
  std::string cache_salt;

  // If not 0, all tokens but the first, which are only guesses. The item has an output after each
  // token or after none, and no tee. Until its next call that adds positions, the sequence can go
  // on from before any guess.
  int draft = 0;
  std::vector<LogitEdits> draft_edits;  // if any, they replace `edits` after each guess
  // These two need a runner that takes drafts. The second is [tokens][hidden], for a
  // Model::join or for a Model::Part that follows another.
  bool want_hidden = false;
  std::vector<float> hidden;

  const LogitEdits& edits_for(int output) const {
    return output > 0 && !draft_edits.empty() ? draft_edits[output - 1] : edits;
  }
  int size() const { return tokens.empty() ? 1 : static_cast<int>(tokens.size()); }
  int end() const { return start + size(); }
};

// A ragged batch, with at most one item for each sequence.
struct Step {
  // Usually all of them. After a range that stops short, the runner keeps each item's hidden state
  // until the same item, tokens and all, comes with the next range. Outputs come only with the last
  // layer. An earlier layer whose KV is shared may by then hold positions beyond the item.
  Range layers;
  std::vector<Item> items;
};

// What another machine did for an item. Only it knows what its cache held.
struct RemoteTiming {
  int cached = 0;
  double read_ms = 0;     // by its own clock, so without the link
  double latency_ms = 0;  // until its first byte came
};

struct ItemResult {
  enum class Status {
    kOk,
    kOutOfMemory,  // no room for the KV; nothing changed
    kFailed,       // see `error`; truncate the sequence to before the item, or close it
  };
  Status status = Status::kOk;
  std::string error;
  std::vector<Token> tokens;  // [outputs]
  std::vector<float> logits;  // [outputs][vocab], before any sampling rule, if wanted
  std::optional<RemoteTiming> remote;
  // [outputs][hidden] after the final norm, if wanted; or all tokens', from a part without the head
  std::vector<float> hidden;

  bool ok() const { return status == Status::kOk; }
  static ItemResult failure(std::string error) { return {Status::kFailed, std::move(error)}; }
  static ItemResult out_of_memory();
  static ItemResult not_finite();
  // not_finite() if any token is kNoToken.
  static ItemResult sampled(std::vector<Token> tokens, std::vector<float> logits);
};

// What one runner can take, fixed when it loads.
struct Capacity {
  int context = 0;      // positions in one sequence, as far as its memory allows
  int step_tokens = 0;  // tokens in one step, over all its items
  int step_outputs = 0;
  // A step's layers start at a multiple of this, and end at one or at the last.
  int layer_group = 1;
  // False if its KV lives on another machine. It then neither imports nor exports, and an item that
  // has its history may start anywhere, and pass its tee's stops.
  bool holds_kv = true;
  int chunk = 1;  // an item costs as much as if it were padded to a multiple of this
  int steps = 2;  // in flight at once

  struct Drafts {
    int step_tokens = 0;    // the most that answers with drafts should have in a step; 0 takes none
    int longest = 15;       // guesses in one item
    double token_cost = 0;  // what each token after the first adds to such a step, roughly
    bool exact = false;     // no bit of a result depends on how many tokens that step has
    double first_cost = 0;  // what having several tokens adds, once
    bool is_urgent = false;  // its steps are so short that it pays to keep a core watching for them
  };
  Drafts drafts;

  // For a runner that copies weights to its device for a long prompt. One of `least` tokens or more
  // should go layer by layer, `most` at a time, so that each layer is copied once for all of those.
  struct Streaming {
    int least = 0;  // 0 for any other runner
    int most = 0;
  };
  Streaming streaming;
};

// A model loaded on a device, and the KV of its sequences.
//
// A recurrent layer keeps only its latest state, and a windowed one only its window. So a sequence
// can go on from its end, from its checkpoints, and otherwise only where `resumable` says so.
//
// One thread makes, calls and destroys a runner. Calls take effect in the order they are made,
// whether or not earlier steps have finished. A fault in one item is reported in its result; a
// call that breaks this contract, or a fault of the whole device, throws Error.
class Runner {
 public:
  virtual ~Runner() = default;  // Waits for work in flight.

  virtual Capacity capacity() const = 0;
  virtual std::size_t free_kv_bytes() const = 0;

  // Starts a sequence, empty or with the KV and the checkpoints of a prefix, whose length must be
  // resumable. The two are independent afterwards.
  virtual void open(SeqId seq, std::optional<Prefix> from) = 0;
  // Sets memory aside for `length` positions, or returns false and changes nothing.
  // Optional: submit and import_kv take what they need.
  virtual bool reserve(SeqId seq, int length) = 0;
  // Likewise for all that an item needs, which has passed its checks.
  virtual bool reserve_for(const Item& item, Range /*layers*/) {
    return reserve(item.seq, item.end());
  }
  // The positions that every layer holds, counting steps in flight.
  virtual int length(SeqId seq) const = 0;
  // Replaces the sequence's checkpoints. Each must be resumable, or not yet passed by any layer.
  // With recurrent layers, an item or a slab must then end there. They take memory once passed.
  virtual void set_checkpoints(SeqId seq, const Positions& positions) = 0;
  // The position, at or before `wanted`, to go back to in order to go on from `wanted`.
  virtual int resumable(SeqId seq, int wanted) const = 0;
  // Forgets positions and checkpoints past a resumable `length`, and frees what was set aside.
  virtual void truncate(SeqId seq, int length) = 0;
  // Steps in flight still give their results. Never throws, even for an unknown sequence.
  virtual void close(SeqId seq) = 0;

  // May return before the step is done. Each item must start where its layers' KV ends.
  virtual void submit(Step step) = 0;
  // Whether collect would return without waiting. Tees are fed during this call too.
  virtual bool finished() = 0;
  // Once finished() is true: how many older steps are still in flight. Only a runner that holds no
  // KV lets a step overtake, and never one with the same sequence.
  virtual int overtaken() const { return 0; }
  // Waits for the oldest step or one that overtakes it, and for its tees. One result for each item,
  // in order.
  virtual std::vector<ItemResult> collect() = 0;

  // Gives `sink`, before it returns, the slabs that take each layer through `tokens` and let it go
  // on from their end, which must be resumable. An empty range has none.
  virtual void export_kv(SeqId seq, Range tokens, const KvSink& sink) = 0;
  // Appends to one layer; the slab must start where that layer's KV ends. KV may be of any DType.
  // It may be blank only where no checkpoint needs it.
  // Returns false, and changes nothing, if there is no room.
  virtual bool import_kv(SeqId seq, const KvSlab& slab) = 0;
};

// For running only some of a step's items. The first removes those whose result is already a
// failure; the second puts the results of the rest in their places.
void keep_ok_items(Step& step, std::span<const ItemResult> results);
void merge_results(std::span<ItemResult> results, std::vector<ItemResult> of_ok_items);

// Samples an item's outputs from their logits, [outputs][vocab], for runners that do so on the
// host. `tokens` are the item's own, with a fed-back token filled in.
ItemResult sample_on_host(const Item& item, std::span<const Token> tokens,
                          std::span<const float> logits);

}  // namespace pd

#pragma once

#include <algorithm>
#include <optional>

#include "device/runner.h"

namespace pd {

// The end of a chunk from `first` that may be as long as `end`, and must not pass any of `cuts`.
inline int chunk_end(int first, int end, const Positions& cuts) {
  const auto cut = cuts.upper_bound(first);
  return cut == cuts.end() ? end : std::min(end, *cut);
}

// The order in which one runner goes through its part of a prompt.
//
// Chunk by chunk, each chunk goes through all layers before the next starts. Layer by layer, all
// chunks go through a layer group first, so that another runner can follow one group behind, or so
// that its weights are copied once. The hidden states wait meanwhile, so a runner may limit them.
class ChunkedPrefill {
 public:
  struct Piece {
    Range tokens;
    Range layers;
  };

  ChunkedPrefill(Range tokens, int layers, const Capacity& capacity, Positions cuts)
      : tokens_(tokens),
        layers_(layers),
        capacity_(capacity),
        cuts_(std::move(cuts)),
        next_(tokens.begin),
        together_(together_from(tokens.begin)) {}

  Range tokens() const { return tokens_; }
  int last_group() const { return whole_groups(layers_ - 1); }  // its first layer

  int tokens_left() const { return tokens_.end - next_; }  // when going chunk by chunk
  // Roughly, in tokens through all layers.
  int work_left() const {
    const double layers_done = 1.0 * pass_.begin / layers_;
    return tokens_.end - (pass_.empty() ? next_ : together_.begin) -
           static_cast<int>(layers_done * together_.size());
  }
  bool is_midway() const { return pass_.begin > 0 || !pass_.empty(); }  // layer by layer

  // Use only one of these two. The first gives an empty range when there is no more.
  Range next_chunk(int room) { return take(room, tokens_.end); }
  // Only the layers below `ready` may run.
  std::optional<Piece> next_by_layer(int ready) {
    if (pass_.empty()) {
      pass_.end = ready == layers_ ? ready : std::max(whole_groups(ready), pass_.begin);
      const bool is_cut =
          capacity_.streaming.least > 0 && chunk_end(next_, together_.end, cuts_) < together_.end;
      if (together_.size() > capacity_.step_tokens || is_cut) {
        pass_.end = std::min(pass_.end, pass_.begin + capacity_.layer_group);
      }
      if (pass_.empty()) return std::nullopt;
    }
    const Piece piece = {take(capacity_.step_tokens, together_.end), pass_};
    if (next_ < together_.end) return piece;
    if (pass_.end == layers_ && next_ < tokens_.end) {
      together_ = together_from(next_);
      pass_ = {};
    } else {
      next_ = together_.begin;
      pass_.begin = pass_.end;
    }
    return piece;
  }

 private:
  int whole_groups(int layers) const { return layers - layers % capacity_.layer_group; }

  Range together_from(int first) const {
    const int left = tokens_.end - first;
    const int most = capacity_.streaming.most;
    return {first, first + (most > 0 && left > most ? ceil_div(left, ceil_div(left, most)) : left)};
  }

  Range take(int most, int end) {
    const int first = next_;
    next_ = chunk_end(first, first + std::min(most, end - first), cuts_);
    return {first, next_};
  }

  Range tokens_;
  int layers_;
  Capacity capacity_;
  Positions cuts_;
  int next_;
  Range together_;  // the tokens that go through a layer before any goes through the next
  Range pass_;      // the layers that the chunks are going through
};

}  // namespace pd

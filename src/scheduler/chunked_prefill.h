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
// chunks go through a layer group first, so that another runner can follow one group behind.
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
        next_(tokens.begin) {}

  Range tokens() const { return tokens_; }
  int last_group() const { return whole_groups(layers_ - 1); }  // its first layer

  int tokens_left() const { return tokens_.end - next_; }  // when going chunk by chunk
  // Roughly, in tokens through all layers.
  int work_left() const {
    const double layers_left = 1 - 1.0 * pass_.begin / layers_;
    return static_cast<int>(layers_left * tokens_.size()) -
           (pass_.empty() ? next_ - tokens_.begin : 0);
  }

  // Use only one of these two. The first gives an empty range when there is no more.
  Range next_chunk(int room) { return take(room); }
  // Only the layers below `ready` may run.
  std::optional<Piece> next_by_layer(int ready) {
    if (pass_.empty()) {
      pass_.end = ready == layers_ ? ready : std::max(whole_groups(ready), pass_.begin);
      if (tokens_.size() > capacity_.step_tokens) {
        pass_.end = std::min(pass_.end, pass_.begin + capacity_.layer_group);
      }
      if (pass_.empty()) return std::nullopt;
    }
    const Piece piece = {take(capacity_.step_tokens), pass_};
    if (next_ == tokens_.end) {
      next_ = tokens_.begin;
      pass_.begin = pass_.end;
    }
    return piece;
  }

 private:
  int whole_groups(int layers) const { return layers - layers % capacity_.layer_group; }

  Range take(int most) {
    const int first = next_;
    next_ = chunk_end(first, first + std::min(most, tokens_.end - first), cuts_);
    return {first, next_};
  }

  Range tokens_;
  int layers_;
  Capacity capacity_;
  Positions cuts_;
  int next_;
  Range pass_;  // the layers that the chunks are going through
};

}  // namespace pd

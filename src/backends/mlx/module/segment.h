#pragma once

#include <span>
#include <vector>

#include "backends/mlx/module/kv_cache.h"
#include "device/snapshots.h"

namespace pd::mlx {

// A recurrent layer's state: flat arrays in f32, which one after another have the spec's layout.
// The convolution's numbers begin the first array, and the heads' matrices end the last. Steps keep
// those two apart, as joining them would copy both for each token.
using State = std::vector<mx::array>;

// One sequence's rows in a ragged batch.
struct Segment {
  Range rows;
  int start = 0;                       // the position of the first row
  std::vector<KvCache>* kv = nullptr;  // [layers]
  // [layers]. A recurrent layer starts from the newest, or from zeros if there is none, and adds
  // its state at the end of the positions.
  std::vector<Snapshots<State>>* states = nullptr;
  int draft = 0;  // as in Item

  Range positions() const { return {start, start + rows.size()}; }
};

// The rows that `run` gives for each segment, one on top of the next.
template <class Run>
mx::array map_segments(std::span<const Segment> segments, const Run& run) {
  std::vector<mx::array> each;
  each.reserve(segments.size());
  for (const Segment& segment : segments) each.push_back(run(segment));
  return mx::concatenate(std::move(each), 0);
}

// The same for a recurrent layer, where each guess of a draft is a segment, and so leaves a state.
template <class Run>
mx::array map_runs(std::span<const Segment> segments, const Run& run) {
  std::vector<Segment> runs;
  for (Segment one : segments) {
    const int end = one.rows.end;
    for (one.rows.end -= one.draft; one.rows.end <= end;
         one.rows = {one.rows.end, one.rows.end + 1}) {
      runs.push_back(one);
      one.start = one.positions().end;
    }
  }
  return map_segments(runs, run);
}

}  // namespace pd::mlx

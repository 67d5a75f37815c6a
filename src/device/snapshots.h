#pragma once

#include <map>

#include "device/retention.h"

namespace pd {

// One layer's recurrent state in one sequence: the newest, and those at its checkpoints. There is
// none at position 0, where it is all zeros. A State is a handle, so copies of this share memory.
template <class State>
class Snapshots {
 public:
  bool empty() const { return states_.empty(); }
  bool has(int position) const { return states_.contains(position); }
  const State& at(int position) const { return states_.at(position); }
  // These two need it not to be empty.
  const State& newest() const { return states_.rbegin()->second; }
  int newest_position() const { return states_.rbegin()->first; }

  void add(int position, State state) { states_.insert_or_assign(position, std::move(state)); }
  void truncate(int length) { states_.erase(states_.upper_bound(length), states_.end()); }
  // Drops all but the newest and those at `checkpoints`.
  void thin(const Positions& checkpoints) {
    if (states_.size() < 2) return;
    std::erase_if(states_, [&checkpoints, last = newest_position()](const auto& entry) {
      return entry.first != last && !checkpoints.contains(entry.first);
    });
  }

 private:
  std::map<int, State> states_;
};

}  // namespace pd

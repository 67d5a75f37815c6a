#include "scheduler/drafts/step_times.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace pd {

void StepTimes::add(int tokens, double ms) {
  // Contexts grow, and a size that once seemed dear deserves another try.
  constexpr int kStepsRemembered = 200;
  Times& times = times_[tokens];
  std::shift_right(times.latest.begin(), times.latest.end(), 1);
  times.latest.front() = ms;
  times.count = std::min<int>(times.count + 1, times.latest.size());
  times.step = ++steps_;
  std::erase_if(times_,
                [&](const auto& one) { return one.second.step + kStepsRemembered < steps_; });
}

double StepTimes::ms(int tokens) const {
  const auto trusted = [](const auto& one) { return one.second.count > 1; };  // the first is slow
  const auto scaled = [&](const auto& one) {
    const auto& [size, times] = one;
    return std::ranges::min(std::span(times.latest).first(times.count)) * expected(tokens) /
           expected(size);
  };
  const auto split = times_.upper_bound(tokens);
  const auto above = std::find_if(split, times_.end(), trusted);
  const auto below = std::find_if(std::reverse_iterator(split), times_.rend(), trusted);
  if (below == times_.rend()) return above == times_.end() ? 0 : scaled(*above);
  if (above == times_.end()) return scaled(*below);
  return std::lerp(scaled(*below), scaled(*above),
                   1.0 * (tokens - below->first) / (above->first - below->first));
}

}  // namespace pd

#pragma once

#include <span>
#include <vector>

namespace pd {

// An answer has a checkpoint at each multiple of this, and keeps the last two. The next prompt may
// part from it shortly before its end, where a stop string cut it or white space was trimmed.
inline constexpr int kAnswerCheckpointStride = 32;

// Whether a position is in the series that thins out through a long text. An edit anywhere past
// the first of them leaves one in the later half of what comes before it.
bool is_in_checkpoint_series(int position);

// Where a prompt of `length` tokens is worth a checkpoint, the most valuable first: just before its
// answer, at `hints`, and along the series. Each may cost a step, so two that are near become the
// earlier one. It depends on nothing else, so that two machines choose alike.
std::vector<int> checkpoint_places(int length, std::span<const int> hints);

// Hints for a saved prompt that has none: a short question often follows a long, fixed text.
std::vector<int> guessed_hints(int length);

}  // namespace pd

#pragma once

#include <span>
#include <vector>

#include "scheduler/saved/piece.h"

// Which pieces in a folder serve a prompt. There is no index, so processes have none to agree on.
namespace pd::saved {

struct Match {
  PieceName name;
  int shared = 0;  // where its tokens end, or part from the prompt's
};

// Only pieces that part from the prompt are opened. A damaged one is deleted, since its name would
// keep a sound one from being written.
std::vector<Match> find_matches(const Folder& folder, const Retention& retention,
                                const KeyedPrompt& prompt);

struct Link {
  PieceName name;
  Range used;
};

// The pieces that take a sequence from the start of `within` as far through it as any can.
std::vector<Link> longest_chain(std::span<const Match> matches, const Retention& retention,
                                Range within);

}  // namespace pd::saved

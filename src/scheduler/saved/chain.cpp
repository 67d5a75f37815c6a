#include "scheduler/saved/chain.h"

#include <algorithm>

#include "scheduler/prefix_cache.h"

namespace pd::saved {

std::vector<Match> find_matches(const Folder& folder, const Retention& retention,
                                const KeyedPrompt& prompt) {
  std::vector<Match> matches;
  for (const std::string& stem : folder.stems()) {
    const std::optional<PieceName> name = PieceName::parse(stem);
    if (!name || !prompt.has_opening_of(*name)) continue;
    if (prompt.has_all_of(*name)) {
      matches.push_back({*name, name->tokens.end});
    } else if (const auto piece = PieceReader::open(folder, retention, prompt.key(), *name)) {
      matches.push_back({*name, common_length(piece->tokens(), prompt.tokens())});
    } else {
      folder.remove(stem);
    }
  }
  return matches;
}

// A piece can be joined anywhere. With states or windows, it can be left only at its end.
std::vector<Link> longest_chain(std::span<const Match> matches, const Retention& retention,
                                Range within) {
  std::vector<Link> chain;
  for (int at = within.begin;; at = chain.back().used.end) {
    Link best = {.used = {at, at}};
    for (const auto& [name, shared] : matches) {
      const int end = std::min(shared, within.end);
      if (name.tokens.begin <= at && end > best.used.end &&
          (end == name.tokens.end || retention.keeps_all(name.tokens.end))) {
        best = {name, {at, end}};
      }
    }
    if (best.used.empty()) return chain;
    chain.push_back(best);
  }
}

}  // namespace pd::saved

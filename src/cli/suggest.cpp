#include "cli/suggest.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/utf8.h"

namespace pd::cli {
namespace {

// Letters added, dropped or changed, and neighbours swapped.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      std::size_t& here = cost[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      here = std::min(
          {cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        here = std::min(here, cost[i - 2][j - 2] + 1);
    }
  }
  return cost.back().back();
}

}  // namespace

std::optional<std::string> did_you_mean(std::string_view word, std::span<const std::string> known) {
  const std::string typed = lower_case(word.substr(0, 256));
  std::size_t too_many = typed.size() < 6 ? 2 : 3;
  std::optional<std::string> guess;
  for (const std::string& name : known) {
    const std::string lower = lower_case(name);
    const bool opens = typed.size() > 3 && lower.starts_with(typed);
    if (const std::size_t slips = opens ? 1 : edit_distance(typed, lower); slips < too_many) {
      too_many = slips;
      guess = fmt::format("did you mean {}?", name);
    }
  }
  return guess;
}

}  // namespace pd::cli

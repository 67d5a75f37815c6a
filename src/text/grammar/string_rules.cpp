#include "text/grammar/string_rules.h"

#include <algorithm>
#include <deque>

namespace pd::grammar {
namespace {

constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
constexpr std::string_view kEscapes = "\"\\bfnrt";

// The characters that lead from a state to each other one, as far as they can be written.
using Moves = std::map<int, CharacterSet>;

Moves moves_of(const Language::State& state) {
  constexpr std::pair<char32_t, char32_t> kWritable[] = {
      {'\b', '\n'}, {'\f', '\r'}, {' ', 0xD7FF}, {0xE000, kLastCodePoint}};
  Moves moves;
  char32_t first = 0;
  for (const auto& [last, to] : state.arcs) {
    for (const auto& [low, high] : kWritable) {
      if (first <= high && last >= low)
        moves[to].emplace_back(std::max(first, low), std::min(last, high));
    }
    first = last + 1;
  }
  return moves;
}

// The fewest characters from each state to an end; kUnbounded if there is no way.
std::vector<int> distances_of(const Language& language, const std::vector<Moves>& moves) {
  std::vector<std::vector<int>> sources(moves.size());
  std::vector<int> distances(moves.size(), kUnbounded);
  std::deque<int> found;
  for (int state = 0; state < std::ssize(moves); ++state) {
    for (const auto& [to, set] : moves[state]) sources[to].push_back(state);
    if (!language.states[state].accepts) continue;
    distances[state] = 0;
    found.push_back(state);
  }
  for (; !found.empty(); found.pop_front()) {
    for (const int source : sources[found.front()]) {
      if (distances[source] != kUnbounded) continue;
      distances[source] = distances[found.front()] + 1;
      found.push_back(source);
    }
  }
  return distances;
}

bool has_all_plain(const CharacterSet& set) {
  const auto has = [&](char32_t low, char32_t high) {
    return std::ranges::any_of(
        set, [&](const auto& range) { return range.first <= low && range.second >= high; });
  };
  if (!has(0x80, 0xD7FF) || !has(0xE000, kLastCodePoint)) return false;
  for (char32_t character = ' '; character < 0x80; ++character) {
    if (is_plain(character) && !has(character, character)) return false;
  }
  return true;
}

}  // namespace

int Strings::of(const Language& language, int most, Escapes escapes, int next) {
  std::vector<Moves> moves;
  std::ranges::transform(language.states, std::back_inserter(moves), moves_of);
  const std::vector<int> distances = distances_of(language, moves);
  const bool counts = most != kUnbounded;
  // A state is entered only while there is room for the rest.
  std::vector<int> nodes;
  for (const int distance : distances) {
    const bool is_live = distance != kUnbounded && distance <= most;
    nodes.push_back(is_live ? build_.add({.most = counts ? most - distance : most})
                            : Rules::kNothing);
  }
  for (int state = 0; state < std::ssize(nodes); ++state) {
    if (nodes[state] == Rules::kNothing) continue;
    const auto loop = moves[state].find(state);
    const bool takes_plain = loop != moves[state].end() && (!counts || distances[state] == 0) &&
                             has_all_plain(loop->second);
    const int more = build_.repeat(nodes[state], 0, most, {.takes_plain = takes_plain},
                                   distances[state] == 0 ? next : Rules::kNothing);
    for (const auto& [to, set] : moves[state]) {
      if (nodes[to] == Rules::kNothing) continue;
      // Asked before the character's first byte, so that no part of one leads nowhere.
      const bool may_not_fit = counts && distances[to] > 0 && distances[to] >= distances[state];
      const int from = may_not_fit ? build_.add({.most = most - distances[to]}) : more;
      if (may_not_fit) build_.link(more, from);
      add_moves(from, set, escapes, nodes[to]);
    }
  }
  return nodes.front();
}

void Strings::add_moves(int from, const CharacterSet& set, Escapes escapes, int to) {
  const std::string_view escaped = escapes == Escapes::kJson ? kEscaped : "";
  CharacterSet longer;
  for (const auto& [first, last] : set) {
    if (first < 0x80) build_.add_edges(from, first, std::min<int>(last, 0x7F), escaped, to);
    if (last >= 0x80) longer.emplace_back(std::max<char32_t>(first, 0x80), last);
    for (const char32_t character : escaped) {
      if (character >= first && character <= last) longer.emplace_back(character, character);
    }
  }
  if (longer.empty()) return;
  const auto [rule, fresh] = long_characters_.try_emplace({longer, escapes});
  if (fresh) {
    rule->second = build_.add();
    for (const auto& [first, last] : longer) {
      if (first >= 0x80) {
        build_.add_characters(rule->second, first, last, Rules::kEnd);
      } else {
        build_.link(build_.extend(build_.extend(rule->second, '\\'),
                                  kEscapes[kEscaped.find(static_cast<char>(first))]),
                    Rules::kEnd);
      }
    }
  }
  build_.link(from, build_.call({rule->second}, to));
}

}  // namespace pd::grammar

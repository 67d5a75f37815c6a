#include "text/grammar/text.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "text/reply/pattern.h"

namespace pd::grammar {
namespace {

using Words = std::set<std::string>;

bool is_a_start(const Words& words, const std::string& text) {
  const auto found = words.lower_bound(text);
  return found != words.end() && found->starts_with(text);
}

// The longest end of the text that one of the words starts with.
std::string longest_start(const Words& words, std::string text) {
  while (!text.empty() && !is_a_start(words, text)) text.erase(0, 1);
  return text;
}

std::string bytes_after(const Words& words, const std::string& start) {
  std::string bytes;
  for (auto word = words.upper_bound(start); word != words.end() && word->starts_with(start);
       ++word) {
    if (!bytes.ends_with((*word)[start.size()])) bytes += (*word)[start.size()];
  }
  return bytes;
}

bool none_starts_plain(const Words& words) {
  return std::ranges::none_of(bytes_after(words, ""), is_plain);
}

}  // namespace

int markup(Builder& build, std::string_view pattern, int next, std::string_view name) {
  const std::vector<std::string_view> units = units_of(pattern);
  const auto is_one_of = [](std::string_view unit, std::string_view bytes) {
    return trim_start(unit).size() == 1 && bytes.find(unit.back()) != bytes.npos;
  };
  for (std::size_t at = units.size(); at-- > 0;) {
    const std::string_view core = trim_start(units[at]);
    const std::string_view spaces = units[at].substr(0, units[at].size() - core.size());
    next = core[0] == kNameSlot     ? build.literal(name, next)
           : core[0] == kWordSlot   ? build.pattern("[0-9a-zA-Z_]([0-9a-zA-Z_]?){15}", next)
           : core[0] == kNumberSlot ? build.pattern("[0-9]([0-9]?){2}", next)
                                    : build.marker(core, next);
    if (!spaces.empty() || is_one_of(core, "{}]") || (at > 0 && is_one_of(units[at - 1], "{[,:"))) {
      const bool is_usual = spaces.size() <= 1 || spaces == "\n\n";
      next =
          is_usual ? build.gap(next) : build.choice({build.gap(next), build.literal(spaces, next)});
    }
  }
  return next;
}

int free_text(Builder& build, const FreeText& text) {
  Words exits, openings;
  std::string exit_bytes;
  for (const auto& [word, node] : text.exits) exit_bytes += *exits.insert(word).first;
  for (std::string opening : text.openings) {
    std::erase_if(opening, is_space);
    openings.insert(std::move(opening));
  }

  // The start of an opening that the text is so far, and that of an exit which it ends with.
  using State = std::pair<std::optional<std::string>, std::string>;
  std::map<State, int> nodes;
  std::vector<State> waiting;
  const auto node_of = [&](State state) {
    if (state.first && openings.contains(*state.first)) return Rules::kNothing;
    if (exits.contains(state.second)) return text.exits.at(state.second);
    if (state.first && !is_a_start(openings, *state.first)) state.first.reset();
    if (!nodes.contains(state)) {
      nodes[state] = build.add({.ends = text.may_end,
                                .takes_plain = state == State() && none_starts_plain(exits),
                                .takes_marker = true});
      waiting.push_back(state);
    }
    return nodes[state];
  };
  const int start = node_of({"", ""});
  while (!waiting.empty()) {
    const State state = std::move(waiting.back());
    waiting.pop_back();
    const int node = nodes[state];
    const auto& [opened, tail] = state;
    const std::string telling =
        exit_bytes + (opened ? bytes_after(openings, *opened) += kSpaces : "");
    std::string taken;
    for (const char byte : std::set(telling.begin(), telling.end())) {
      const State next = {opened && !is_space(byte) ? *opened + byte : opened,
                          longest_start(exits, tail + byte)};
      if (next == State()) continue;
      taken += byte;
      build.add_edges(node, byte & 0xFF, byte & 0xFF, "", node_of(next));
    }
    build.add_edges(node, 0, 0xFF, taken, node_of({}));
  }
  return start;
}

}  // namespace pd::grammar

#include "text/grammar/language.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>

#include "base/error.h"

namespace pd::grammar {
namespace {

constexpr std::size_t kMaxStates = 50'000;
constexpr std::size_t kMaxArcs = 2'000'000;

void check_states(std::size_t count) {
  if (count > kMaxStates)
    fail<UsageError>(
        "a string of the schema needs more than the limit of {} states; make it simpler",
        kMaxStates);
}

}  // namespace

void Language::State::extend(char32_t last, int to) {
  if (arcs.empty() || arcs.back().to != to) return arcs.push_back({last, to});
  arcs.back().last = last;
}

Language Language::at_least(int characters) {
  check_states(characters);
  Language result;
  for (int count = 0; count <= characters; ++count) {
    result.states.push_back(
        {count == characters, {{kLastCodePoint, std::min(count + 1, characters)}}});
  }
  return result;
}

Language Language::one_of(std::span<const std::string> texts) {
  constexpr int kDead = 1;
  Language result = {std::vector<State>(2)};
  std::map<std::pair<int, char32_t>, int> trie;
  for (const std::string& text : texts) {
    int state = 0;
    for (const char32_t character : code_points(text)) {
      state = trie.try_emplace({state, character}, trie.size() + 2).first->second;
      check_states(trie.size());
    }
    result.states.resize(trie.size() + 2);
    result.states[state].accepts = true;
  }
  const auto fill_to = [](State& state, char32_t end) {
    if (end > (state.arcs.empty() ? 0 : state.arcs.back().last + 1)) state.extend(end - 1, kDead);
  };
  for (const auto& [from, to] : trie) {
    fill_to(result.states[from.first], from.second);
    result.states[from.first].extend(from.second, to);
  }
  for (State& state : result.states) fill_to(state, kLastCodePoint + 1);
  return result;
}

bool Language::has(std::string_view text) const {
  int state = 0;
  for (const char32_t character : code_points(text))
    state = std::ranges::lower_bound(states[state].arcs, character, {}, &Arc::last)->to;
  return states[state].accepts;
}

std::size_t Language::size() const {
  std::size_t arcs = 0;
  for (const State& state : states) arcs += state.arcs.size();
  return arcs;
}

Language operator&(const Language& a, const Language& b) {
  std::vector<std::pair<int, int>> pairs = {{0, 0}};
  std::map<std::pair<int, int>, int> numbers = {{pairs[0], 0}};
  Language both;
  for (std::size_t arcs = 0; both.states.size() < pairs.size();) {
    const Language::State& first = a.states[pairs[both.states.size()].first];
    const Language::State& second = b.states[pairs[both.states.size()].second];
    Language::State& state =
        both.states.emplace_back(Language::State{first.accepts && second.accepts});
    for (auto i = first.arcs.begin(), j = second.arcs.begin(); i != first.arcs.end(); ++arcs) {
      const auto [found, fresh] = numbers.try_emplace({i->to, j->to}, pairs.size());
      if (fresh) pairs.push_back(found->first);
      const char32_t last = std::min(i->last, j->last);
      state.extend(last, found->second);
      i += i->last == last ? 1 : 0;
      j += j->last == last ? 1 : 0;
    }
    check_growth(pairs.size(), arcs);
  }
  return both;
}

Language operator~(Language language) {
  for (Language::State& state : language.states) state.accepts = !state.accepts;
  return language;
}

void check_growth(std::size_t states, std::size_t steps) {
  check_states(std::max(states, steps / (kMaxArcs / kMaxStates)));
}

std::u32string code_points(std::string_view text) {
  std::u32string characters;
  while (!text.empty()) {
    utf8proc_int32_t character = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(
        reinterpret_cast<const std::uint8_t*>(text.data()), std::ssize(text), &character);
    characters += length > 0 ? static_cast<char32_t>(character) : U'\uFFFD';
    text.remove_prefix(std::max<utf8proc_ssize_t>(length, 1));
  }
  return characters;
}

}  // namespace pd::grammar

#include "text/grammar/text.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <set>
#include <vector>

#include "base/utf8.h"
#include "text/reply/pattern.h"

namespace pd::grammar {
namespace {

using Words = std::set<std::string>;

constexpr char32_t kLastCodePoint = 0x10FFFF;

bool is_key_byte(char byte) {
  return is_word_byte(byte) || byte == '-' || byte == '.' || byte == '$';
}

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

// Of valid UTF-8.
std::set<char32_t> characters_in(const Words& words) {
  std::set<char32_t> characters;
  for (const std::string& word : words) {
    for (std::size_t at = 0; at < word.size();) {
      const int length = std::countl_one(static_cast<std::uint8_t>(word[at]));
      char32_t character = word[at++] & (0x7F >> length);
      for (int i = 1; i < length; ++i) character = character << 6 | (word[at++] & 0x3F);
      characters.insert(character);
    }
  }
  return characters;
}

// Makes a node for each state as it is first named, and then has each of them filled.
template <class State>
class States {
 public:
  explicit States(Builder& build) : build_(build) {}

  int node_of(const State& state, Node node = {}) {
    const auto [found, fresh] = nodes_.try_emplace(state);
    if (fresh) waiting_.emplace_back(state, found->second = build_.add(std::move(node)));
    return found->second;
  }

  template <class Fill>
  void fill_each(const Fill& fill) {
    while (!waiting_.empty()) {
      const auto [state, node] = waiting_.back();
      waiting_.pop_back();
      fill(state, node);
    }
  }

 private:
  Builder& build_;
  std::map<State, int> nodes_;
  std::vector<std::pair<State, int>> waiting_;
};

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
  States<State> states(build);
  const auto node_of = [&](State state) {
    if (state.first && openings.contains(*state.first)) return Rules::kNothing;
    if (exits.contains(state.second)) return text.exits.at(state.second);
    if (state.first && !is_a_start(openings, *state.first)) state.first.reset();
    return states.node_of(state, {.ends = text.may_end,
                                  .takes_plain = state == State() && none_starts_plain(exits),
                                  .takes_marker = true});
  };
  const int start = node_of({"", ""});
  states.fill_each([&](const State& state, int node) {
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
  });
  return start;
}

int characters_without(Builder& build, std::span<const std::string> words, int least, int most,
                       int next) {
  const Words banned(words.begin(), words.end());
  const std::set<char32_t> telling = characters_in(banned);
  States<std::string> states(build);  // by the start of a word that the text ends with
  const int start = states.node_of("");
  states.fill_each([&](const std::string& tail, int node) {
    const int more = build.repeat(node, least, most,
                                  {.takes_plain = tail.empty() && none_starts_plain(banned)}, next);
    char32_t low = 0;
    for (const char32_t character : telling) {
      std::string longer = tail;
      append_utf8(longer, character);
      longer = longest_start(banned, longer);
      if (longer.empty()) continue;
      if (character > low) build.add_characters(more, low, character - 1, start);
      if (!banned.contains(longer))
        build.add_characters(more, character, character, states.node_of(longer));
      low = character + 1;
    }
    build.add_characters(more, low, kLastCodePoint, start);
  });
  return start;
}

bool is_bare_key(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, is_key_byte);
}

int bare_key_except(Builder& build, std::span<const std::string> names, int next) {
  const Words taken(names.begin(), names.end());
  std::string others;
  for (char byte = '$'; byte <= 'z'; ++byte) others += std::string(is_key_byte(byte) ? 0 : 1, byte);
  const int tail = build.choice({next});
  build.add_edges(tail, '$', 'z', others, tail);
  build.add_characters(tail, 0xA1, kLastCodePoint, tail);

  States<std::string> states(build);  // by the start of a name that the key is so far
  const int start = states.node_of("");
  states.fill_each([&](const std::string& key, int node) {
    const std::string onward = bytes_after(taken, key);
    if (!key.empty() && !taken.contains(key)) build.link(node, next);
    if (std::ranges::all_of(onward, is_key_byte))
      build.add_characters(node, 0xA1, kLastCodePoint, tail);
    build.add_edges(node, '$', 'z', others + onward, tail);
    for (const char byte : onward) {
      if (is_key_byte(byte)) build.add_edges(node, byte, byte, "", states.node_of(key + byte));
    }
  });
  return start;
}

}  // namespace pd::grammar

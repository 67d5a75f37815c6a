#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pd::grammar {

inline constexpr char32_t kLastCodePoint = 0x10FFFF;

// A regular set of strings, as a deterministic automaton over code points. What makes one throws
// UsageError past the limit on its size.
struct Language {
  struct Arc {
    char32_t last;  // and it starts after the arc before it
    int to;
  };
  struct State {
    bool accepts = false;
    std::vector<Arc> arcs;  // cover every code point

    void extend(char32_t last, int to);
  };
  std::vector<State> states;  // from the first

  static Language at_least(int characters);
  static Language one_of(std::span<const std::string> texts);

  bool has(std::string_view text) const;
  std::size_t size() const;  // in arcs
};

Language operator&(const Language& a, const Language& b);
Language operator~(Language language);

// For whatever makes a language: throws once it has too many states, or has taken too many steps.
void check_growth(std::size_t states, std::size_t steps);

// Bytes that are not UTF-8 count as U+FFFD.
std::u32string code_points(std::string_view text);

}  // namespace pd::grammar

#include "text/grammar/regex_syntax.h"

#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/utf8.h"
#include "text/grammar/language.h"

namespace pd::grammar {
namespace {

CharacterSet either(CharacterSet a, const CharacterSet& b) {
  a.insert(a.end(), b.begin(), b.end());
  std::ranges::sort(a);
  CharacterSet result;
  for (const auto& range : a) {
    if (result.empty() || range.first > result.back().second + 1) result.push_back(range);
    result.back().second = std::max(result.back().second, range.second);
  }
  return result;
}

CharacterSet all_but(const CharacterSet& set) {
  CharacterSet result;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) result.emplace_back(next, first - 1);
    next = last + 1;
  }
  if (next <= kLastCodePoint) result.emplace_back(next, kLastCodePoint);
  return result;
}

// Of Unicode's general categories that start so, such as "L" or "Nd".
CharacterSet category(std::string_view start) {
  static const std::map<std::string_view, CharacterSet> categories = [] {
    std::map<std::string_view, CharacterSet> sets;
    for (int first = 0, next = 1; first <= kLastCodePoint; ++next) {
      if (next <= kLastCodePoint && utf8proc_category(next) == utf8proc_category(first)) continue;
      sets[utf8proc_category_string(first)].emplace_back(first, next - 1);
      first = next;
    }
    return sets;
  }();
  CharacterSet result;
  for (const auto& [name, set] : categories) {
    if (name.starts_with(start)) result = either(std::move(result), set);
  }
  return result;
}

Reading opposite(Reading reading) {
  return reading == Reading::kWide ? Reading::kNarrow : Reading::kWide;
}

// For \d, \w and \s.
CharacterSet shorthand(char32_t letter, Reading reading) {
  const bool wide = reading == Reading::kWide;
  if (letter == 'd') return wide ? category("Nd") : CharacterSet{{'0', '9'}};
  if (letter == 'w' && !wide) return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (letter == 'w')
    return either(either(category("L"), category("N")), either(category("M"), category("Pc")));
  if (!wide) return {{'\t', '\r'}, {' ', ' '}};
  return either(category("Z"), {{'\t', '\r'}, {0x1C, 0x1F}, {0x85, 0x85}, {0xFEFF, 0xFEFF}});
}

class Parser {
  using Kind = Expression::Kind;

 public:
  explicit Parser(std::string_view pattern) : text_(code_points(pattern)), rest_(text_) {}

  Expression whole(Reading reading) {
    Expression result = choice(reading, 0);
    if (!rest_.empty()) fail<UsageError>("it has a stray )");
    return result;
  }

 private:
  static constexpr int kMaxDepth = 100;

  bool take(std::u32string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  char32_t next() {
    if (rest_.empty()) fail<UsageError>("it ends too soon");
    const char32_t character = rest_.front();
    rest_.remove_prefix(1);
    return character;
  }

  Expression choice(Reading reading, int depth) {
    if (depth > kMaxDepth)
      fail<UsageError>("its groups nest deeper than the limit of {}", kMaxDepth);
    Expression result = {Kind::kChoice};
    do {
      Expression& sequence = result.parts.emplace_back();
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') {
        sequence.parts.push_back(repeated(atom(reading, depth)));
        check_growth(0, ranges_ += 1 + sequence.parts.back().set.size());
      }
    } while (take(U"|"));
    return result;
  }

  Expression atom(Reading reading, int depth) {
    if (take(U"^")) return {Kind::kStart};
    if (take(U"$")) return {Kind::kEnd};
    if (take(U"(")) return group(reading, depth + 1);
    if (take(U"[")) return {.kind = Kind::kSet, .set = bracketed(reading)};
    if (take(U".")) {
      return {.kind = Kind::kSet,
              .set = all_but(reading == Reading::kWide
                                 ? CharacterSet{{'\n', '\n'}}
                                 : CharacterSet{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
    }
    if (rest_.find_first_of(U"*+?") == 0) fail<UsageError>("it repeats nothing");
    return {.kind = Kind::kSet, .set = single(reading)};
  }

  Expression group(Reading reading, int depth) {
    const Kind kind = take(U"?=") ? Kind::kAhead : take(U"?!") ? Kind::kNotAhead : Kind::kSequence;
    if (rest_.starts_with(U"?<=") || rest_.starts_with(U"?<!")) fail<UsageError>("it looks behind");
    if (take(U"?<") || take(U"?P<")) {
      while (next() != '>') continue;
    } else if (!take(U"?:") && take(U"?")) {
      fail<UsageError>("it sets flags");
    }
    Expression result = {kind};
    result.parts.push_back(choice(kind == Kind::kNotAhead ? opposite(reading) : reading, depth));
    next();
    return result;
  }

  std::optional<int> count() {
    constexpr int kMost = 1'000'000;
    std::optional<int> value;
    while (rest_.find_first_of(U"0123456789") == 0)
      value = std::min<int>(value.value_or(0) * 10 + (next() - '0'), kMost);
    return value;
  }

  Expression repeated(Expression once) {
    Expression result = {.kind = Kind::kRepeat, .most = -1};
    const std::u32string_view before = rest_;
    if (take(U"{")) {
      const std::optional<int> least = count();
      const std::optional<int> most = take(U",") ? count() : least;
      if (!(least || most) || !take(U"}")) {
        rest_ = before;  // just a brace
        return once;
      }
      if (!least || (most && most < least))
        fail<UsageError>("it has a count that is not well-formed");
      result.least = *least;
      result.most = most.value_or(-1);
    } else if (take(U"+")) {
      result.least = 1;
    } else if (take(U"?")) {
      result.most = 1;
    } else if (!take(U"*")) {
      return once;
    }
    take(U"?");  // a lazy repeat matches the same strings
    result.parts.push_back(std::move(once));
    return result;
  }

  CharacterSet bracketed(Reading reading) {
    const bool negated = take(U"^");
    if (negated) reading = opposite(reading);
    const auto is_one = [](const CharacterSet& set) {
      return set.size() == 1 && set[0].first == set[0].second;
    };
    CharacterSet set;
    while (!take(U"]")) {
      CharacterSet more = single(reading);
      if (is_one(more) && !rest_.starts_with(U"-]") && take(U"-")) {
        const CharacterSet last = single(reading);
        if (is_one(last) && last[0].first < more[0].first)
          fail<UsageError>("it has a range that runs backwards");
        more = is_one(last) ? CharacterSet{{more[0].first, last[0].first}}
                            : either(either(more, last), {{'-', '-'}});
      }
      set.insert(set.end(), more.begin(), more.end());
    }
    set = either(std::move(set), {});
    return negated ? all_but(set) : set;
  }

  // A character, or an escape.
  CharacterSet single(Reading reading) {
    char32_t character = next();
    if (character != '\\') return {{character, character}};
    character = next();
    if (std::u32string_view(U"dwspDWSP").find(character) != std::u32string_view::npos) {
      const char32_t lower = character | 32;
      const CharacterSet set =
          lower == 'p' ? property()
                       : shorthand(lower, lower == character ? reading : opposite(reading));
      check_growth(0, ranges_ += 4 * set.size());
      return lower == character ? set : all_but(set);
    }
    if (const std::size_t at = std::u32string_view(U"0tnvfr").find(character);
        at != std::u32string_view::npos) {
      character = at == 0 ? 0 : '\t' + at - 1;
    } else if (character == 'x' || character == 'u') {
      character = hexadecimal(character == 'x' ? 2 : 4);
    } else if (character < 0x80 && std::isalnum(static_cast<int>(character))) {
      fail<UsageError>("it has \\{}", static_cast<char>(character));
    }
    return {{character, character}};
  }

  char32_t hexadecimal(int digits) {
    const bool braced = take(U"{");
    char32_t value = 0;
    while (braced ? !take(U"}") : digits-- > 0) {
      const std::size_t digit = std::u32string_view(U"0123456789abcdef").find(next() | 32);
      value = value * 16 + digit;
      if (digit > 15 || value > kLastCodePoint)
        fail<UsageError>("it has an escape that is not well-formed");
    }
    return value;
  }

  CharacterSet property() {
    std::string name;
    if (take(U"{")) {
      while (!take(U"}")) append_utf8(name, next());
    }
    CharacterSet set = name.empty() ? CharacterSet() : category(name);
    if (set.empty())
      fail<UsageError>("it has a \\p that is not a general category, such as \\p{{Lu}}");
    return set;
  }

  std::u32string text_;
  std::u32string_view rest_;
  std::size_t ranges_ = 0;  // a measure of the work
};

}  // namespace

Expression parse_regex(std::string_view pattern, Reading reading) {
  return Parser(pattern).whole(reading);
}

}  // namespace pd::grammar

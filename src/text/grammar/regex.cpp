#include "text/grammar/regex.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"

namespace pd::grammar {
namespace {

// Thompson's construction, and then the subset construction.
class Nfa {
  using Kind = Expression::Kind;

 public:
  // For strings that have a match at their start, or with `searches` anywhere.
  Nfa(const Expression& expression, bool searches) {
    start_ = add({.skips = {build(expression, kMatched)}});
    if (!searches) return;
    const int anything = add({.set = &everything_, .to = start_});
    nodes_[start_].skips.push_back(anything);
  }

  Language language() {
    const std::vector<Run> runs = cut_alphabet();
    std::vector<std::vector<int>> sets = {closure({start_}, true, false)};
    std::map<std::vector<int>, int> numbers;
    Language result;
    while (result.states.size() < sets.size()) {
      const std::vector<int> members = sets[result.states.size()];
      Language::State state = {closure(members, result.states.empty(), true) ==
                               std::vector{kMatched}};
      std::map<int, int> targets;  // by group
      for (const Run& run : runs) {
        const auto [target, is_new] = targets.try_emplace(run.group);
        if (is_new) {
          const auto [found, fresh] = numbers.try_emplace(after(members, run.last), sets.size());
          if (fresh) sets.push_back(found->first);
          target->second = found->second;
        }
        state.extend(run.last, target->second);
      }
      check_growth(sets.size(), steps_ += runs.size());
      result.states.push_back(std::move(state));
    }
    return result;
  }

 private:
  static constexpr int kMatched = 0;

  struct Node {
    std::vector<int> skips;
    Kind needs = Kind::kSequence;       // or kStart or kEnd, to take the skips
    const CharacterSet* set = nullptr;  // leads `to`
    int to = 0;
  };

  // Code points up to `last`. Those of one group are in the same sets.
  struct Run {
    char32_t last;
    int group;
  };

  static bool contains(const CharacterSet& set, char32_t character) {
    const auto found =
        std::ranges::lower_bound(set, character, {}, &CharacterSet::value_type::second);
    return found != set.end() && found->first <= character;
  }

  int add(Node node) {
    check_growth(nodes_.size(), 0);
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  int build(const Expression& expression, int next) {
    const auto& [kind, parts, set, least, most] = expression;
    check_growth(0, ++steps_);
    if (kind == Kind::kAhead || kind == Kind::kNotAhead)
      fail<UsageError>("it looks ahead elsewhere than straight after an opening ^");
    if (kind == Kind::kStart || kind == Kind::kEnd) return add({{next}, kind});
    if (kind == Kind::kSet) return add({.set = &set, .to = next});
    if (kind == Kind::kRepeat) return repeat(parts.front(), least, most, next);
    Node choice;
    for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
      if (kind == Kind::kChoice) choice.skips.push_back(build(*part, next));
      if (kind == Kind::kSequence) next = build(*part, next);
    }
    return kind == Kind::kChoice ? add(std::move(choice)) : next;
  }

  int repeat(const Expression& once, int least, int most, int next) {
    int start = add({{next}});
    if (most < 0) {
      const int again = build(once, start);
      nodes_[start].skips.push_back(again);
    }
    for (int count = least; count < most; ++count) start = add({{build(once, start), next}});
    for (int count = 0; count < least; ++count) start = build(once, start);
    return start;
  }

  std::vector<Run> cut_alphabet() {
    std::set<const CharacterSet*> sets;
    std::set<char32_t> lasts = {kLastCodePoint};
    for (const Node& node : nodes_) {
      if (!node.set || !sets.insert(node.set).second) continue;
      for (const auto& [first, last] : *node.set)
        lasts.insert({first > 0 ? first - 1 : last, last});
    }
    check_growth(0, steps_ += sets.size() * lasts.size() / 8);
    std::map<std::vector<bool>, int> groups;
    std::vector<Run> runs;
    for (const char32_t last : lasts) {
      std::vector<bool> within;
      within.reserve(sets.size());
      for (const CharacterSet* set : sets) within.push_back(contains(*set, last));
      runs.push_back({last, groups.try_emplace(std::move(within), groups.size()).first->second});
    }
    return runs;
  }

  std::vector<int> after(const std::vector<int>& members, char32_t character) {
    std::vector<int> moved;
    for (const int member : members) {
      const Node& node = nodes_[member];
      if (node.set && contains(*node.set, character)) moved.push_back(node.to);
    }
    check_growth(0, steps_ += members.size() / 8);
    return closure(std::move(moved), false, false);
  }

  // The nodes that wait for a character or for the end. A match stands alone, since it stays one.
  std::vector<int> closure(std::vector<int> pending, bool at_start, bool at_end) {
    std::set<int> seen;
    while (!pending.empty()) {
      const int index = pending.back();
      pending.pop_back();
      if (index == kMatched) return {kMatched};
      const Node& node = nodes_[index];
      const bool passes =
          node.needs == Kind::kStart ? at_start : node.needs != Kind::kEnd || at_end;
      if (seen.insert(index).second && passes)
        pending.insert(pending.end(), node.skips.begin(), node.skips.end());
      ++steps_;
    }
    std::erase_if(
        seen, [&](int index) { return !nodes_[index].set && nodes_[index].needs != Kind::kEnd; });
    return {seen.begin(), seen.end()};
  }

  const CharacterSet everything_ = {{0, kLastCodePoint}};
  std::vector<Node> nodes_ = {{.set = &everything_, .to = kMatched}};
  int start_ = 0;
  std::size_t steps_ = 0;
};

}  // namespace

Language matching(std::string_view pattern, Reading reading) {
  using Kind = Expression::Kind;
  Expression whole = parse_regex(pattern, reading);
  std::vector<Expression>& parts = whole.parts.front().parts;
  const bool is_anchored =
      whole.parts.size() == 1 && !parts.empty() && parts.front().kind == Kind::kStart;
  Language result = Language::at_least(0);
  for (std::size_t at = 1, size = 0; is_anchored && at < parts.size(); ++at) {
    const Kind kind = parts[at].kind;
    if (kind != Kind::kAhead && kind != Kind::kNotAhead) break;
    const Language ahead = Nfa(parts[at].parts.front(), false).language();
    result = result & (kind == Kind::kAhead ? ahead : ~ahead);
    check_growth(0, size += 10'000 + result.size());
    parts[at] = {};
  }
  return result & Nfa(whole, !is_anchored).language();
}

Language containing(std::string_view word) {
  Expression sequence;
  for (const char32_t character : code_points(word))
    sequence.parts.push_back({.kind = Expression::Kind::kSet, .set = {{character, character}}});
  return Nfa(sequence, true).language();
}

}  // namespace pd::grammar

#include "text/grammar/rules.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace pd::grammar {
namespace {

constexpr std::size_t kMaxNodes = 250'000;
constexpr int kMaxIndent = 40;

Node::Edge edge(int low, int high, int to) {
  return {static_cast<std::uint8_t>(low), static_cast<std::uint8_t>(high), to};
}

// The digits of the magnitudes in a range.
class Digits {
 public:
  Digits(Builder& builder, bool whole, int next) : builder_(builder), whole_(whole), next_(next) {}

  int between(Fixed low, Fixed high) {
    const int start = builder_.choice({from(low, high, kOne)});
    for (Fixed unit = kOne; unit <= high / 10;) {
      unit *= 10;
      builder_.link(start, from(std::max(low, unit), high, unit));
    }
    return start;
  }

 private:
  // The next digit is worth `unit`, and it and the rest must add up to `low` to `high`.
  int from(Fixed low, Fixed high, Fixed unit) {
    low = std::max<Fixed>(low, 0);
    high = std::min(high, unit * 10 - 1);
    if (low > high) return Rules::kNothing;
    const std::tuple key(low, high, unit);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    Node node;
    for (int digit = 0; digit < 10; ++digit) {
      const int to = after(low - digit * unit, high - digit * unit, unit);
      if (digit > 0 && node.edges.back().to == to) {
        ++node.edges.back().high;
      } else {
        node.edges.push_back(edge('0' + digit, '0' + digit, to));
      }
    }
    return known_[key] = builder_.add(std::move(node));
  }

  // What follows a digit that was worth `unit`.
  int after(Fixed low, Fixed high, Fixed unit) {
    if (high < 0) return Rules::kNothing;
    if (unit > kOne) return from(low, high, unit / 10);
    const int stop = low <= 0 ? next_ : Rules::kNothing;
    if (whole_ || unit == 1) return stop;
    const int more = from(low, high, unit / 10);
    if (more == Rules::kNothing) return stop;
    const auto [joined, fresh] = joined_.try_emplace({stop, more});
    if (fresh) {
      joined->second = builder_.choice({stop, unit == kOne ? builder_.literal(".", more) : more});
    }
    return joined->second;
  }

  Builder& builder_;
  bool whole_;
  int next_;
  std::map<std::tuple<Fixed, Fixed, Fixed>, int> known_;
  std::map<std::pair<int, int>, int> joined_;
};

// The index of the first `wanted` outside brackets, or the text's size.
std::size_t find_outside(std::string_view text, char wanted) {
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    depth += (text[at] == '(') - (text[at] == ')');
    if (depth == 0 && text[at] == wanted) return at;
  }
  return text.size();
}

}  // namespace

int Builder::add(Node node) {
  if (rules_.nodes.size() + calls_ >= kMaxNodes) {
    fail<UsageError>("the schema needs more than the limit of {} states; make it smaller",
                     kMaxNodes);
  }
  rules_.nodes.push_back(std::move(node));
  return static_cast<int>(rules_.nodes.size()) - 1;
}

int Builder::call(std::vector<int> rules, int next) {
  calls_ += rules.size();
  return add({.calls = std::move(rules), .after = next});
}

int Builder::include(const Rules& other) {
  const int shift = static_cast<int>(rules_.nodes.size());
  for (Node node : other.nodes) {
    for (Node::Edge& each : node.edges) each.to += shift;
    for (int& to : node.skips) to += shift;
    for (int& to : node.calls) to += shift;
    node.after += shift;
    add(std::move(node));
  }
  rules_.unchecked.insert(other.unchecked.begin(), other.unchecked.end());
  return other.start + shift;
}

int Builder::literal(std::string_view text, int next) {
  for (auto byte = text.rbegin(); byte != text.rend(); ++byte) {
    next = add({.edges = {edge(*byte, *byte, next)}});
  }
  return next;
}

int Builder::extend(int from, char byte) {
  for (const Node::Edge& each : rules_.nodes[from].edges) {
    if (each.low == static_cast<std::uint8_t>(byte)) return each.to;
  }
  const int to = add();
  rules_.nodes[from].edges.push_back(edge(byte, byte, to));
  return to;
}

int Builder::marker(std::string_view text, int next) {
  for (auto byte = text.rbegin(); byte != text.rend(); ++byte) {
    next = add({.edges = {edge(*byte, *byte, next)}, .takes_marker = true});
  }
  return next;
}

int Builder::pattern(std::string_view text, int next) {
  if (text.empty()) return next;
  if (const std::size_t bar = find_outside(text, '|'); bar < text.size()) {
    return choice({pattern(text.substr(0, bar), next), pattern(text.substr(bar + 1), next)});
  }
  const std::size_t last = text[0] == '('   ? find_outside(text, ')')
                           : text[0] == '[' ? text.find(']')
                                            : 0;
  const std::string_view inside = last == 0 ? text.substr(0, 1) : text.substr(1, last - 1);
  const auto once = [&](int to) {
    if (text[0] == '(') return pattern(inside, to);
    Node node;
    for (std::size_t at = 0; at < inside.size(); ++at) {
      const char low = inside[at];
      if (at + 2 < inside.size() && inside[at + 1] == '-') at += 2;
      node.edges.push_back(edge(low, inside[at], to));
    }
    return add(std::move(node));
  };

  const std::string_view rest = text.substr(last + 1);
  if (rest.starts_with('?')) {
    next = pattern(rest.substr(1), next);
    return choice({next, once(next)});
  }
  if (!rest.starts_with('{')) return once(pattern(rest, next));
  next = pattern(rest.substr(rest.find('}') + 1), next);
  for (int count = std::stoi(std::string(rest.substr(1))); count > 0; --count) next = once(next);
  return next;
}

int Builder::gap(int next) {
  if (gap_rule_ == Rules::kNothing) {
    const int indent = add();
    repeat(indent, 0, kMaxIndent, {.edges = {edge(' ', ' ', indent), edge('\t', '\t', indent)}},
           Rules::kEnd);
    gap_rule_ = choice({literal(" ", Rules::kEnd), pattern("\n\n?", indent)});
  }
  return choice({next, call({gap_rule_}, next)});
}

int Builder::repeat(int loop, int least, int most, Node more, int next) {
  // Without an upper bound the counter stops at `least`, so that states recur.
  more.most = most == kUnbounded ? most : most - 1;
  more.cap = most == kUnbounded ? least : most;
  const int index = add(std::move(more));
  link(loop, index);
  link(loop, add({.skips = {next}, .least = least}));
  return index;
}

int Builder::string_tail(int least, int most, int next) {
  const int loop = add();
  const int one = pattern("[\x80-\xBF]", loop);
  const int two = pattern("[\x80-\xBF]", one);
  const int three = pattern("[\x80-\xBF]", two);
  // A surrogate must be one of a pair.
  const int hex = pattern("[0-9a-fA-F]{2}", loop);
  const int unicode =
      pattern("[0-9a-cefA-CEF][0-9a-fA-F]|[dD]([0-7]|[89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])", hex);
  const int escape = choice({pattern("[\"\\/bfnrt]", loop), literal("u", unicode)});
  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  Node character = {
      .edges = {edge('\\', '\\', escape), edge(0xC2, 0xDF, one),
                edge(0xE0, 0xE0, pattern("[\xA0-\xBF]", one)), edge(0xE1, 0xEC, two),
                edge(0xED, 0xED, pattern("[\x80-\x9F]", one)), edge(0xEE, 0xEF, two),
                edge(0xF0, 0xF0, pattern("[\x90-\xBF]", two)), edge(0xF1, 0xF3, three),
                edge(0xF4, 0xF4, pattern("[\x80-\x8F]", two))},
      .takes_plain = true};
  const int more = repeat(loop, least, most, std::move(character), literal("\"", next));
  add_edges(more, ' ', 0x7F, "\"\\", loop);
  return loop;
}

int Builder::number(Fixed low, Fixed high, bool whole, int next) {
  const bool free = !whole && low == -kLargest && high == kLargest;
  // Two digits of exponent keep it finite.
  Digits digits(*this, whole, free ? pattern("([eE][-+]?[0-9][0-9]?)?", next) : next);
  const int start = add();
  if (high >= 0) link(start, digits.between(low, high));
  if (low < 0) link(start, literal("-", digits.between(high < 0 ? -high : free ? 0 : 1, -low)));
  return start;
}

void Builder::add_characters(int from, char32_t low, char32_t high, int to) {
  if (low > high) return;
  const auto split_after = [&](char32_t last) {
    if (last < low || last >= high) return false;
    add_characters(from, low, last, to);
    add_characters(from, last + 1, high, to);
    return true;
  };
  if (std::ranges::any_of(std::u32string_view(U"\x7F\x7FF\xD7FF\xDFFF\xFFFF"), split_after)) return;
  if (low >= 0xD800 && low <= 0xDFFF) return;
  // Once the two ends differ in a byte, each later byte must span its whole range.
  for (char32_t tail = 0x3F; low >= 0x80 && (low | tail) != (high | tail);
       tail = tail << 6 | 0x3F) {
    if ((low & tail) != 0 && split_after(low | tail)) return;
    if ((high & tail) != tail && split_after((high & ~tail) - 1)) return;
  }
  std::string first, last;
  append_utf8(first, low);
  append_utf8(last, high);
  for (std::size_t at = first.size() - 1; at > 0; --at)
    to = add({.edges = {edge(first[at], last[at], to)}});
  rules_.nodes[from].edges.push_back(edge(first[0], last[0], to));
}

void Builder::add_edges(int from, int low, int high, std::string_view except, int to) {
  for (int byte = low; byte <= high + 1; ++byte) {
    if (byte <= high && except.find(static_cast<char>(byte)) == std::string_view::npos) continue;
    if (low < byte) rules_.nodes[from].edges.push_back(edge(low, byte - 1, to));
    low = byte + 1;
  }
}

std::vector<bool> Builder::prune() {
  // A node is live once it has both: from an edge or a skip, or from a rule and what follows it.
  constexpr int kCallEnds = 1, kGoesOn = 2, kBoth = 3;
  std::vector<Node>& nodes = rules_.nodes;
  std::vector<std::vector<std::pair<int, int>>> gives(nodes.size());
  std::vector<int> has(nodes.size()), found;
  for (int at = 0; at < std::ssize(nodes); ++at) {
    const Node& node = nodes[at];
    for (const Node::Edge& each : node.edges) gives[each.to].emplace_back(at, kBoth);
    for (const int to : node.skips) gives[to].emplace_back(at, kBoth);
    for (const int to : node.calls) gives[to].emplace_back(at, kCallEnds);
    if (!node.calls.empty()) gives[node.after].emplace_back(at, kGoesOn);
    if (node.ends) found.push_back(at);
  }
  std::vector<bool> live(nodes.size());
  while (!found.empty()) {
    const int at = found.back();
    found.pop_back();
    if (live[at]) continue;
    live[at] = true;
    for (const auto& [node, part] : gives[at]) {
      has[node] |= part;
      if (has[node] == kBoth) found.push_back(node);
    }
  }
  const auto is_dead = [&](int to) { return !live[to]; };
  for (Node& node : nodes) {
    std::erase_if(node.edges, [&](const Node::Edge& each) { return is_dead(each.to); });
    std::erase_if(node.skips, is_dead);
    std::erase_if(node.calls, is_dead);
  }
  return live;
}

Rules Builder::finish(int start) && {
  rules_.start = start;
  return std::move(rules_);
}

}  // namespace pd::grammar

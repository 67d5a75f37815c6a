#pragma once

#include <climits>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace pd::grammar {

inline constexpr int kUnbounded = INT_MAX;

// A number in units of 10^-18, which leaves 20 digits before the point.
using Fixed = __int128;
inline constexpr Fixed kOne = 1'000'000'000'000'000'000;
inline constexpr Fixed kLargest = kOne * kOne * 100 - 1;

// A state of a pushdown automaton over bytes. A rule that is called reads a byte before it calls
// itself, and has one counter, which starts at 0.
struct Node {
  struct Edge {
    std::uint8_t low, high;
    int to;
  };
  std::vector<Edge> edges;
  std::vector<int> skips;  // reached without reading
  std::vector<int> calls;  // the first nodes of rules; when one ends, go on at `after`
  int after = 0;
  bool ends = false;
  // Entering needs least <= counter <= most, and then adds 1 to a counter that is below `cap`.
  int least = 0, most = kUnbounded, cap = 0;
  // Plain characters (see is_plain) lead back here, each adding to the counter.
  bool takes_plain = false;
  bool takes_marker = false;  // a marker's special token may come next
};

// Whether a byte of valid UTF-8 means nothing in a JSON string, and opens no marker.
constexpr bool is_plain(std::uint8_t byte) {
  return byte >= ' ' && byte != '"' && byte != '\\' && byte != '<' && byte != '[';
}

struct Schema;

// Once pruned, the end can be reached from wherever the start leads.
struct Rules {
  static constexpr int kEnd = 0;
  static constexpr int kNothing = 1;  // leads nowhere
  std::vector<Node> nodes = {{.ends = true}, {}};
  int start = kNothing;
  // The schemas that the nodes do not wholly enforce, by tool, and under "" the answer's.
  std::map<std::string, std::shared_ptr<const Schema>, std::less<>> unchecked;
};

// Builds from back to front: most methods give a node that reads something and goes on at `next`.
// Throws UsageError when the rules grow too large.
class Builder {
 public:
  explicit Builder(Rules rules = {}) : rules_(std::move(rules)) {}

  int add(Node node = {});
  void link(int from, int to) { rules_.nodes[from].skips.push_back(to); }
  int choice(std::initializer_list<int> options) { return add({.skips = options}); }
  int call(std::vector<int> rules, int next);
  // Grows a trie forwards: the node that `byte` leads to, which is made if need be.
  int extend(int from, char byte);
  // Copies other rules in, and gives their start.
  int include(const Rules& other);

  int literal(std::string_view text, int next);
  // As literal(), but special tokens may spell its parts.
  int marker(std::string_view text, int next);
  void allow_marker(int node) { rules_.nodes[node].takes_marker = true; }
  // Takes bytes, [a-z], (a|b), ? and {n}, and has no escapes. Only for our own patterns.
  int pattern(std::string_view text, int next);

  // Nothing or a space; gap() also takes one or two line breaks and an indent.
  int space(int next) { return choice({next, literal(" ", next)}); }
  int gap(int next);

  // Links `loop` to `next` once the counter is `least`, and while it is below `most` to `more`,
  // whose index it gives. What follows `more` should lead back to `loop`.
  int repeat(int loop, int least, int most, Node more, int next);

  // A JSON string of `least` to `most` characters.
  int string(int least, int most, int next) {
    return literal("\"", string_tail(least, most, next));
  }
  int number(Fixed low, Fixed high, bool whole, int next);

  // Adds edges for the UTF-8 of these code points, but for surrogates.
  void add_characters(int from, char32_t low, char32_t high, int to);
  void add_edges(int from, int low, int high, std::string_view except, int to);

  // Cuts off every node that cannot reach an end, and says which can.
  std::vector<bool> prune();
  Rules finish(int start) &&;

 private:
  int string_tail(int least, int most, int next);

  Rules rules_;
  std::size_t calls_ = 0;
  int gap_rule_ = Rules::kNothing;
};

}  // namespace pd::grammar

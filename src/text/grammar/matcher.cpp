#include <algorithm>
#include <compare>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>

#include "base/error.h"
#include "base/utf8.h"
#include "text/grammar/grammar.h"
#include "text/grammar/rules.h"
#include "text/tokenizer/tokenizer.h"

namespace pd {
namespace grammar {

using Mask = std::vector<std::uint32_t>;

// Tokens by their bytes, in depth-first order. A second token with the same bytes is a sibling.
struct Trie {
  struct Entry {
    int depth;  // of its parent
    int end;    // the first entry that is not below it
    Token token;
    std::uint8_t byte;
  };
  std::vector<Entry> entries;
  int height = 0;
};

// Most tokens are plain: whole characters that any string takes if it has room. So inside a string
// only the few others need to be tried.
struct TokenTables {
  static constexpr int kMaxPlain = 32;  // characters
  std::vector<std::string> bytes;       // empty for a token that is never text
  std::vector<Token> eos;
  std::vector<Token> markers;  // the special tokens that may spell markup
  Trie plain, other;
  std::vector<Mask> plain_within;  // by the most characters
};

namespace {

constexpr Token kNoToken = -1;

void set_bit(Mask& mask, Token token) { mask[token / 32] |= 1U << token % 32; }

Trie make_trie(std::vector<Token> tokens, const std::vector<std::string>& bytes) {
  std::ranges::sort(tokens, [&](Token a, Token b) { return bytes[a] < bytes[b]; });
  Trie trie;
  std::vector<std::size_t> path;
  const auto climb_to = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back()) {
      trie.entries[path.back()].end = trie.entries.size();
    }
  };
  std::string_view last;
  for (const Token token : tokens) {
    const std::string_view text = bytes[token];
    climb_to(std::min<std::size_t>(std::ranges::mismatch(text, last).in1 - text.begin(),
                                   text.size() - 1));
    for (int depth = path.size(); depth < std::ssize(text); ++depth) {
      path.push_back(trie.entries.size());
      trie.entries.push_back({depth, 0, kNoToken, static_cast<std::uint8_t>(text[depth])});
    }
    trie.entries.back().token = token;
    trie.height = std::max<int>(trie.height, text.size());
    last = text;
  }
  climb_to(0);
  return trie;
}

// The length of the longest token that `text` begins with, or 0, and that token.
std::pair<int, Token> longest_start(const Trie& trie, std::string_view text) {
  std::pair<int, Token> best;
  int depth = 0;
  for (std::size_t at = 0; at < trie.entries.size() && depth < std::ssize(text);) {
    const Trie::Entry& entry = trie.entries[at];
    if (entry.depth < depth) break;
    const bool matches = entry.byte == static_cast<std::uint8_t>(text[depth]);
    at = matches ? at + 1 : entry.end;
    depth += matches;
    if (matches && entry.token != kNoToken) best = {depth, entry.token};
  }
  return best;
}

// One way to be in the rules. Its stack names the set of threads that go on when its rule ends.
// Callers share a rule that they enter at the same byte, so ambiguity cannot multiply with depth.
struct Thread {
  int node, counter, stack;
  auto operator<=>(const Thread&) const = default;
};
using Threads = std::vector<Thread>;  // sorted

// Numbers sets of threads as they turn up. The empty set is 0.
class Numbering {
 public:
  Numbering() { number({}); }

  int number(Threads threads) {
    const auto [found, fresh] = numbers_.try_emplace(std::move(threads), size());
    if (fresh) sets_.push_back(&found->first);
    held_ += fresh ? found->first.size() : 0;
    return found->second;
  }
  const Threads& operator[](int number) const { return *sets_[number]; }
  int size() const { return static_cast<int>(sets_.size()); }
  std::size_t held() const { return held_; }

 private:
  std::map<Threads, int> numbers_;
  std::vector<const Threads*> sets_;
  std::size_t held_ = 0;
};

// The rules as a deterministic automaton, made as far as it is used. A state is a set of threads.
class Automaton {
 public:
  static constexpr int kDead = 0;

  explicit Automaton(const Rules& rules) : nodes_(rules.nodes) {}

  const Threads& threads(int state) const { return states_[state]; }
  const Node& node(const Thread& thread) const { return nodes_[thread.node]; }

  int state_of(Threads threads) {
    const int state = states_.number(std::move(threads));
    next_.resize(states_.size() * std::size_t{256}, kUnknown);
    return state;
  }

  // All that `pending` leads to without reading.
  int settle(Threads pending) {
    std::set<Thread> seen;
    std::map<int, std::set<Thread>> callers;  // by rule
    Threads result;
    while (!pending.empty()) {
      Thread thread = pending.back();
      pending.pop_back();
      const Node& at = node(thread);
      if (thread.counter >= at.least && thread.counter <= at.most && seen.insert(thread).second) {
        thread.counter += thread.counter < at.cap;
        if (!at.edges.empty() || (at.ends && thread.stack == 0)) result.push_back(thread);
        for (const int to : at.skips) pending.push_back({to, thread.counter, thread.stack});
        for (const int rule : at.calls) {
          callers[rule].insert({at.after, thread.counter, thread.stack});
        }
        if (at.ends) {
          pending.insert(pending.end(), stacks_[thread.stack].begin(), stacks_[thread.stack].end());
        }
      }
      if (!pending.empty()) continue;
      for (const auto& [rule, waiting] : callers) {
        pending.push_back({rule, 0, stacks_.number({waiting.begin(), waiting.end()})});
      }
      callers.clear();
    }
    std::ranges::sort(result);
    return state_of(std::move(result));
  }

  int step(int state, std::uint8_t byte) {
    const int next = next_[state * std::size_t{256} + byte];
    return next != kUnknown ? next : explore(state, byte);
  }

  int step(int state, std::string_view bytes) {
    for (const char byte : bytes) state = step(state, static_cast<std::uint8_t>(byte));
    return state;
  }

  bool is_full() const { return states_.size() > 2048 || states_.held() > 1'000'000; }

  // The threads of a forgotten state stay valid.
  void forget_states() {
    states_ = {};
    next_.clear();
  }

 private:
  static constexpr int kUnknown = -1;

  int explore(int state, int byte) {
    int low = 0, high = 255;  // the bytes that take the same edges
    Threads moved;
    for (const Thread& thread : states_[state]) {
      for (const Node::Edge& edge : node(thread).edges) {
        if (edge.high < byte) {
          low = std::max(low, edge.high + 1);
        } else if (edge.low > byte) {
          high = std::min(high, edge.low - 1);
        } else {
          low = std::max<int>(low, edge.low);
          high = std::min<int>(high, edge.high);
          moved.push_back({edge.to, thread.counter, thread.stack});
        }
      }
    }
    const int next = moved.empty() ? kDead : settle(std::move(moved));
    std::fill_n(next_.begin() + state * std::ptrdiff_t{256} + low, high - low + 1, next);
    return next;
  }

  std::span<const Node> nodes_;
  Numbering states_, stacks_;
  std::vector<int> next_;  // [state][byte]
};

}  // namespace
}  // namespace grammar

using grammar::Automaton;
using grammar::Mask;
using grammar::Thread;
using grammar::TokenTables;

TokenIndex::TokenIndex(const Tokenizer& tokenizer, int vocab, std::vector<Token> eos,
                       std::span<const Token> markers) {
  std::erase_if(eos, [&](Token token) { return token < 0 || token >= vocab; });
  if (eos.empty()) {
    fail("the model has no end-of-text token, so its replies cannot be held to a schema");
  }
  TokenTables tables = {.bytes = std::vector<std::string>(vocab), .eos = std::move(eos)};
  tables.plain_within.assign(TokenTables::kMaxPlain + 1, Mask(ceil_div(vocab, 32)));
  std::vector<Token> plain, other;
  for (Token token = 0; token < std::min(vocab, tokenizer.size()); ++token) {
    std::string bytes = tokenizer.token_bytes(token);
    if (bytes.empty() || std::ranges::count(tables.eos, token) > 0) continue;
    const auto length =
        std::ranges::count_if(bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
    if (tokenizer.is_special(token)) {
      if (std::ranges::count(markers, token) == 0) continue;
      tables.markers.push_back(token);
    } else if (length <= TokenTables::kMaxPlain && std::ranges::all_of(bytes, grammar::is_plain) &&
               valid_utf8_prefix(bytes) == bytes.size()) {
      plain.push_back(token);
      for (Mask& mask : std::span(tables.plain_within).subspan(length)) {
        grammar::set_bit(mask, token);
      }
    } else {
      other.push_back(token);
    }
    tables.bytes[token] = std::move(bytes);
  }
  tables.plain = grammar::make_trie(std::move(plain), tables.bytes);
  tables.other = grammar::make_trie(std::move(other), tables.bytes);
  tables_ = std::make_shared<const TokenTables>(std::move(tables));
}

// Threads and not a state's number, since another copy may make the automaton forget its states.
struct Matcher::Place {
  grammar::Threads threads;
};

class Matcher::Shared {
 public:
  Shared(std::shared_ptr<const grammar::Rules> rules, std::shared_ptr<const TokenIndex> index)
      : rules_(std::move(rules)),
        index_(std::move(index)),
        tables_(index_->tables_.get()),
        automaton_(*rules_) {}

  Place start() { return {automaton_.threads(automaton_.settle({{rules_->start, 0, 0}}))}; }

  Mask allowed(const Place& place) {
    const std::lock_guard lock(mutex_);
    go_to(place);
    if (masks_.size() >= kMaxMasks) masks_.clear();
    auto found = masks_.find(state_);
    if (found == masks_.end()) found = masks_.emplace(state_, make_mask()).first;
    return found->second;
  }

  Place accept(const Place& place, Token token) {
    const std::lock_guard lock(mutex_);
    go_to(place);
    const int next = after(token);
    if (next == Automaton::kDead) fail("the reply's grammar does not allow token {} here", token);
    return {automaton_.threads(next)};
  }

  std::vector<Token> forced(const Place& place) {
    const std::lock_guard lock(mutex_);
    go_to(place);
    std::string text;
    for (std::optional<std::uint8_t> byte; text.size() < kMaxForced && (byte = only_byte());) {
      text += static_cast<char>(*byte);
      state_ = automaton_.step(state_, *byte);
    }
    std::vector<Token> tokens;
    for (std::string_view rest = text; !rest.empty();) {
      const auto [length, token] = std::max(grammar::longest_start(tables_->plain, rest),
                                            grammar::longest_start(tables_->other, rest));
      if (length == 0) break;
      tokens.push_back(token);
      rest.remove_prefix(length);
    }
    return tokens;
  }

 private:
  static constexpr std::size_t kMaxMasks = 256;
  static constexpr std::size_t kMaxForced = 64;  // bytes

  std::optional<std::uint8_t> only_byte() const {
    std::optional<std::uint8_t> byte;
    for (const Thread& thread : automaton_.threads(state_)) {
      const grammar::Node& node = automaton_.node(thread);
      if (node.ends && thread.stack == 0) return std::nullopt;
      for (const grammar::Node::Edge& edge : node.edges) {
        if (edge.low != edge.high || byte.value_or(edge.low) != edge.low) return std::nullopt;
        byte = edge.low;
      }
    }
    return byte;
  }

  void go_to(const Place& place) {
    if (automaton_.is_full()) {
      automaton_.forget_states();
      masks_.clear();
    }
    state_ = automaton_.state_of(place.threads);
  }

  bool any_node(bool grammar::Node::* flag) const {
    return std::ranges::any_of(automaton_.threads(state_),
                               [&](const Thread& thread) { return automaton_.node(thread).*flag; });
  }

  int after(Token token) {
    if (std::ranges::count(tables_->eos, token) > 0) {
      return any_node(&grammar::Node::ends) ? automaton_.state_of({{grammar::Rules::kEnd, 0, 0}})
                                            : Automaton::kDead;
    }
    if (token < 0 || token >= std::ssize(tables_->bytes) || tables_->bytes[token].empty() ||
        (std::ranges::count(tables_->markers, token) > 0 &&
         !any_node(&grammar::Node::takes_marker))) {
      return Automaton::kDead;
    }
    return automaton_.step(state_, tables_->bytes[token]);
  }

  Mask make_mask() {
    int room = 0;  // for plain characters
    grammar::Threads choosy;
    for (const Thread& thread : automaton_.threads(state_)) {
      const grammar::Node& node = automaton_.node(thread);
      if (node.takes_plain) {
        // The counter already includes the next character.
        room = std::max(room, std::min(node.most - thread.counter, TokenTables::kMaxPlain - 2) + 2);
      } else {
        choosy.push_back(thread);
      }
    }
    Mask mask = tables_->plain_within[room];
    if (room < TokenTables::kMaxPlain) {
      walk(tables_->plain, automaton_.state_of(std::move(choosy)), mask);
    }
    walk(tables_->other, state_, mask);
    for (const auto* tokens : {&tables_->markers, &tables_->eos}) {
      for (const Token token : *tokens) {
        if (after(token) != Automaton::kDead) grammar::set_bit(mask, token);
      }
    }
    if (std::ranges::all_of(mask, [](std::uint32_t word) { return word == 0; })) {
      fail("the model's vocabulary cannot spell what the schema needs next");
    }
    return mask;
  }

  void walk(const grammar::Trie& trie, int state, Mask& mask) {
    std::vector<int> path(trie.height + 1, state);
    for (std::size_t at = 0; at < trie.entries.size();) {
      const grammar::Trie::Entry& entry = trie.entries[at];
      const int next = automaton_.step(path[entry.depth], entry.byte);
      if (next == Automaton::kDead) {
        at = entry.end;
        continue;
      }
      if (entry.token != grammar::kNoToken) grammar::set_bit(mask, entry.token);
      path[entry.depth + 1] = next;
      ++at;
    }
  }

  std::shared_ptr<const grammar::Rules> rules_;
  std::shared_ptr<const TokenIndex> index_;
  const TokenTables* tables_;
  std::mutex mutex_;
  Automaton automaton_;
  int state_ = Automaton::kDead;  // of the matcher that is being served
  std::map<int, Mask> masks_;     // by state
};

Matcher::Matcher(Grammar grammar, std::shared_ptr<const TokenIndex> index)
    : shared_(std::make_shared<Shared>(std::move(grammar.rules_), std::move(index))),
      place_(std::make_shared<const Place>(shared_->start())) {}

std::vector<std::uint32_t> Matcher::allowed() { return shared_->allowed(*place_); }

std::vector<Token> Matcher::forced() { return shared_->forced(*place_); }

void Matcher::accept(Token token) {
  place_ = std::make_shared<const Place>(shared_->accept(*place_, token));
}

}  // namespace pd

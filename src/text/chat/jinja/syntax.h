#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "text/chat/jinja/value.h"

namespace pd::jinja {

// Beside each kind of node are its children.
enum class Op {
  // Expressions.
  kLiteral,
  kName,
  kList,         // items
  kTuple,        // items
  kDict,         // key, value, key, value, ...
  kAttribute,    // object, name
  kItem,         // object, key
  kSlice,        // object, start, stop, step
  kCall,         // callee, arguments
  kFilter,       // input, arguments
  kTest,         // input, arguments
  kNamed,        // the value of a keyword argument, of a default or of a comparison's right side
  kNot,          // operand
  kSign,         // operand
  kAnd,          // left, right
  kOr,           // left, right
  kArithmetic,   // left, right
  kConcat,       // operands
  kCompare,      // first operand, then a kNamed for each operator
  kConditional,  // value if true, condition, value if false
  kCapture,      // a block, whose output is the value
  // Statements.
  kBlock,  // statements
  kPrint,  // value
  kIf,     // condition, block, condition, block, ...
  kFor,    // target, iterable, condition, body, else block
  kSet,    // target, value
  kWith,   // a kSet for each variable, body
  kMacro,  // a kNamed for each parameter, body
  kBreak,
  kContinue,
};

struct Node {
  Op op = Op::kLiteral;
  int line = 0;
  std::string name;  // of a variable, filter, test, macro, keyword or operator
  Value value;       // of a literal
  std::vector<Node> children;
  int height = 1;

  const Node& operator[](std::size_t at) const { return children[at]; }

  // Bounds the tree's height, and so every walk over it, its destructor included.
  void add(Node&& child) {
    height = std::max(height, child.height + 1);
    if (height > kMaxTreeHeight) {
      fail("a chain of operations is over the limit of {} levels", kMaxTreeHeight);
    }
    children.push_back(std::move(child));
  }

  // Puts a new node in this one's place, with this one as its first child.
  void wrap(Op outer, int outer_line, std::string outer_name = {}) {
    Node parent{outer, outer_line, std::move(outer_name)};
    parent.add(std::move(*this));
    *this = std::move(parent);
  }
};

inline Node literal(Value value, int line) { return {Op::kLiteral, line, {}, std::move(value)}; }

}  // namespace pd::jinja

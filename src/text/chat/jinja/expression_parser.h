#pragma once

#include "text/chat/jinja/lexer.h"
#include "text/chat/jinja/syntax.h"

namespace pd::jinja {

// Reads Jinja's expressions. Throws Error with the cursor left at the fault.
class ExpressionParser {
 public:
  // `nesting` counts the blocks and brackets that are open.
  ExpressionParser(Cursor& cursor, int& nesting) : cursor_(cursor), nesting_(nesting) {}

  // Without `conditional` it stops before an "if", which then belongs to the statement.
  Node expression(bool conditional = true);
  // One expression, or several with commas, which make a tuple.
  Node tuple(bool conditional = true);
  // Wraps `input` in the filter whose name comes next.
  void filter(Node& input);

 private:
  Node binary(int lowest_level);
  Node unary();
  Node primary();
  Node collection(Op op, std::string_view closing);
  void postfixes(Node& node);
  void subscript(Node& node);
  void test(Node& input);
  void arguments(Node& call);

  Cursor& cursor_;
  int& nesting_;
};

}  // namespace pd::jinja

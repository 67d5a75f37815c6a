#include "text/chat/jinja/parser.h"

#include "text/chat/jinja/expression_parser.h"
#include "text/chat/jinja/filters.h"
#include "text/chat/jinja/predicates.h"

namespace pd::jinja {
namespace {

class Parser {
 public:
  explicit Parser(Cursor& cursor) : cursor_(cursor), expressions_(cursor, nesting_) {}

  // Statements up to a tag named in `ends`, which is left at its name; or, with none, to the end.
  Node block(std::initializer_list<std::string_view> ends) {
    const DepthGuard guard(nesting_, kMaxNesting, "nesting");
    Node node{Op::kBlock, cursor_.line()};
    while (cursor_.peek().type != Lexeme::kEnd) {
      const Lexeme& first = cursor_.next();
      if (first.type == Lexeme::kText) {
        node.add(printed(literal(Value::literal(first.text), first.line)));
        continue;
      }
      const bool prints = first.type == Lexeme::kPrintOpen;
      for (const std::string_view end : ends) {
        if (!prints && cursor_.at(end)) return node;
      }
      node.add(prints ? printed(expressions_.tuple()) : statement());
      close();
    }
    if (ends.size() > 0) cursor_.refuse(fmt::format("'{}'", *(ends.end() - 1)));
    return node;
  }

 private:
  static Node printed(Node value) {
    value.wrap(Op::kPrint, value.line);
    return value;
  }

  void close() { cursor_.expect(Lexeme::kClose, "the end of the tag"); }
  const std::string& name() { return cursor_.expect(Lexeme::kName, "a name"); }

  // Closes the current tag, then reads the block after it.
  Node body(std::initializer_list<std::string_view> ends) {
    cursor_.skip(":");
    close();
    return block(ends);
  }

  Node last_body(std::string_view end) {
    Node node = body({end});
    cursor_.next();
    return node;
  }

  Node statement() {
    const int line = cursor_.line();
    const std::string& tag = name();
    if (tag == "if") return if_statement(line);
    if (tag == "for") return for_statement(line);
    if (tag == "set") return set_statement(line);
    if (tag == "with") return with_statement(line);
    if (tag == "macro") return macro_statement(line);
    if (tag == "filter") return printed(capture("endfilter", true));
    if (tag == "generation") return printed(capture("endgeneration", false));
    if (tag == "break" || tag == "continue") {
      return {tag == "break" ? Op::kBreak : Op::kContinue, line, tag};
    }
    if (tag.starts_with("end") || tag == "else" || tag == "elif") fail("'{}' is out of place", tag);
    fail("the tag '{}' is not supported", tag);
  }

  Node if_statement(int line) {
    Node node{Op::kIf, line};
    do {
      node.add(expressions_.tuple(false));
      node.add(body({"elif", "else", "endif"}));
    } while (cursor_.skip("elif"));
    if (cursor_.next().text == "else") {
      node.add(literal(Value::boolean(true), line));
      node.add(last_body("endif"));
    }
    return node;
  }

  Node for_statement(int line) {
    Node node{Op::kFor, line};
    node.add(target());
    cursor_.expect("in");
    node.add(expressions_.tuple(false));
    node.add(cursor_.skip("if") ? expressions_.expression() : literal(Value::boolean(true), line));
    if (cursor_.at("recursive")) fail("a 'recursive' loop is not supported");
    node.add(body({"else", "endfor"}));
    node.add(cursor_.next().text == "else" ? last_body("endfor") : Node{Op::kBlock, line});
    return node;
  }

  Node set_statement(int line) {
    Node node{Op::kSet, line};
    if (cursor_.at(".", 1)) {
      Node member{Op::kName, line, name()};
      cursor_.next();
      member.wrap(Op::kAttribute, line, name());
      node.add(std::move(member));
    } else {
      node.add(target());
    }
    node.add(cursor_.skip("=") ? expressions_.tuple() : capture("endset", cursor_.skip("|")));
    return node;
  }

  Node with_statement(int line) {
    Node node{Op::kWith, line};
    while (cursor_.peek().type != Lexeme::kClose) {
      if (!node.children.empty()) cursor_.expect(",");
      Node assignment{Op::kSet, line};
      assignment.add(target());
      cursor_.expect("=");
      assignment.add(expressions_.expression());
      node.add(std::move(assignment));
    }
    node.add(last_body("endwith"));
    return node;
  }

  Node macro_statement(int line) {
    Node node{Op::kMacro, line, name()};
    cursor_.expect("(");
    while (!cursor_.skip(")")) {
      if (!node.children.empty()) cursor_.expect(",");
      Node parameter{Op::kNamed, line, name()};
      parameter.add(cursor_.skip("=") ? expressions_.expression()
                                      : literal(Value::undefined(parameter.name), line));
      node.add(std::move(parameter));
    }
    node.add(last_body("endmacro"));
    return node;
  }

  // The text of the block up to `end`, after the filters that come next if it is `filtered`.
  Node capture(std::string_view end, bool filtered) {
    std::vector<Node> filters;
    for (bool more = filtered; more; more = cursor_.skip("|")) {
      expressions_.filter(filters.emplace_back());
    }
    Node node = last_body(end);
    node.wrap(Op::kCapture, node.line);
    for (Node& filter : filters) {
      node.wrap(Op::kFilter, filter.line, filter.name);
      for (std::size_t at = 1; at < filter.children.size(); ++at) {
        node.add(std::move(filter.children[at]));
      }
    }
    return node;
  }

  // A name, or a tuple of targets.
  Node target() {
    const DepthGuard guard(nesting_, kMaxNesting, "nesting");
    Node tuple{Op::kTuple, cursor_.line()};
    do {
      const bool bracketed = cursor_.skip("(");
      Node item = bracketed ? target() : Node{Op::kName, tuple.line, name()};
      if (bracketed) cursor_.expect(")");
      if (tuple.children.empty() && !cursor_.at(",")) return item;
      tuple.add(std::move(item));
    } while (cursor_.skip(",") && !cursor_.at(")"));
    return tuple;
  }

  Cursor& cursor_;
  int nesting_ = 0;
  ExpressionParser expressions_;
};

struct Surroundings {
  bool in_loop = false;
  bool in_macro = false;
  // Under a condition, Jinja refuses an unknown filter or test only when it is reached.
  bool conditional = false;
};

// Refuses what is well formed but cannot run. Leaves `line` at the fault.
void check(const Node& node, Surroundings around, int& line) {
  line = node.line;
  if (node.op == Op::kFilter && !around.conditional) require_filter(node.name);
  if (node.op == Op::kTest && !around.conditional) require_test(node.name);
  if ((node.op == Op::kBreak || node.op == Op::kContinue) && !around.in_loop) {
    fail("'{}' is supported only directly inside a loop", node.name);
  }
  if (node.op == Op::kName && around.in_macro &&
      (node.name == "varargs" || node.name == "kwargs")) {
    fail("'{}' in a macro is not supported", node.name);
  }
  if (node.op == Op::kIf || node.op == Op::kConditional) around.conditional = true;
  if (node.op == Op::kMacro) around = {.in_macro = true};
  if (node.op == Op::kCapture) around = {.in_macro = around.in_macro};
  for (const Node& child : node.children) {
    const bool loop_body = node.op == Op::kFor && &child == &node[3];
    check(child, loop_body ? Surroundings{true, around.in_macro} : around, line);
  }
}

}  // namespace

Node parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail("its size is over the limit of {} MiB", kMaxSourceBytes >> 20);
  }
  Cursor cursor(lex(source));
  int checked_line = 0;
  try {
    Node root = Parser(cursor).block({});
    check(root, {}, checked_line);
    return root;
  } catch (const Error& error) {
    fail("line {}: {}", checked_line > 0 ? checked_line : cursor.line(), error.what());
  }
}

}  // namespace pd::jinja

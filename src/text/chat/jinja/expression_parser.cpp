#include "text/chat/jinja/expression_parser.h"

#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

struct Binary {
  std::string_view symbol;
  int level;  // A higher one binds tighter.
  Op op;
};

constexpr int kNotLevel = 2;
constexpr Binary kBinaries[] = {
    {"or", 0, Op::kOr},         {"and", 1, Op::kAnd},      {"==", 3, Op::kCompare},
    {"!=", 3, Op::kCompare},    {"<", 3, Op::kCompare},    {"<=", 3, Op::kCompare},
    {">", 3, Op::kCompare},     {">=", 3, Op::kCompare},   {"in", 3, Op::kCompare},
    {"not", 3, Op::kCompare},   {"+", 4, Op::kArithmetic}, {"-", 4, Op::kArithmetic},
    {"~", 5, Op::kConcat},      {"*", 6, Op::kArithmetic}, {"/", 6, Op::kArithmetic},
    {"//", 6, Op::kArithmetic}, {"%", 6, Op::kArithmetic}, {"**", 7, Op::kArithmetic},
};

const Binary* binary_at(const Cursor& cursor) {
  for (const Binary& binary : kBinaries) {
    if (cursor.at(binary.symbol)) return &binary;
  }
  return nullptr;
}

Value number_from(std::string_view text) {
  const std::string_view prefix = text.substr(0, 2);
  const int base = prefix == "0x" ? 16 : prefix == "0o" ? 8 : prefix == "0b" ? 2 : 10;
  if (const auto integer = parse_integer(text.substr(base == 10 ? 0 : 2), base)) {
    return Value::integer(*integer);
  }
  if (const auto real = parse_real(text)) return Value::real(*real);
  fail("cannot read the number '{}'", text);
}

Node name_or_constant(const std::string& name, int line) {
  if (name == "true" || name == "True") return literal(Value::boolean(true), line);
  if (name == "false" || name == "False") return literal(Value::boolean(false), line);
  if (name == "none" || name == "None") return literal(Value::none(), line);
  return {Op::kName, line, name};
}

}  // namespace

Node ExpressionParser::expression(bool conditional) {
  const DepthGuard guard(nesting_, kMaxNesting, "nesting");
  Node node = binary(0);
  while (conditional && cursor_.skip("if")) {
    node.wrap(Op::kConditional, cursor_.line());
    node.add(binary(0));
    node.add(cursor_.skip("else") ? expression() : literal({}, node.line));
  }
  return node;
}

Node ExpressionParser::tuple(bool conditional) {
  Node node = expression(conditional);
  if (cursor_.at(",")) node.wrap(Op::kTuple, cursor_.line());
  while (cursor_.skip(",") && cursor_.peek().type != Lexeme::kClose && !cursor_.at(")")) {
    node.add(expression(conditional));
  }
  return node;
}

Node ExpressionParser::binary(int lowest_level) {
  Node node;
  if (lowest_level <= kNotLevel && cursor_.skip("not")) {
    const DepthGuard guard(nesting_, kMaxNesting, "nesting");
    node = binary(kNotLevel);
    node.wrap(Op::kNot, node.line);
  } else {
    node = unary();
    while (cursor_.at("|") || cursor_.at("is") || cursor_.at("(")) {
      if (cursor_.skip("|")) {
        filter(node);
      } else if (cursor_.skip("is")) {
        test(node);
      } else {
        postfixes(node);
      }
    }
  }
  const Binary* previous = nullptr;
  for (const Binary* found; (found = binary_at(cursor_)) && found->level >= lowest_level;) {
    const int line = cursor_.next().line;
    std::string symbol(found->symbol);
    if (symbol == "not") {
      cursor_.expect("in");
      symbol = "not in";
    }
    // A run of comparisons or of concatenations is one node.
    const bool flat = found->op == Op::kCompare || found->op == Op::kConcat;
    if (!flat || !previous || previous->op != found->op) node.wrap(found->op, line, symbol);
    Node right = binary(found->level + 1);
    if (found->op == Op::kCompare) right.wrap(Op::kNamed, line, symbol);
    node.add(std::move(right));
    previous = found;
  }
  return node;
}

Node ExpressionParser::unary() {
  if (cursor_.at("-") || cursor_.at("+")) {
    const DepthGuard guard(nesting_, kMaxNesting, "nesting");
    const Lexeme& sign = cursor_.next();
    Node node = unary();
    node.wrap(Op::kSign, sign.line, sign.text);
    return node;
  }
  Node node = primary();
  postfixes(node);
  return node;
}

Node ExpressionParser::primary() {
  const int line = cursor_.line();
  if (cursor_.peek().type == Lexeme::kName) return name_or_constant(cursor_.next().text, line);
  if (cursor_.peek().type == Lexeme::kNumber)
    return literal(number_from(cursor_.next().text), line);
  if (cursor_.peek().type == Lexeme::kString) {
    std::string text;
    while (cursor_.peek().type == Lexeme::kString) text += cursor_.next().text;
    return literal(Value::literal(std::move(text)), line);
  }
  if (cursor_.skip("[")) return collection(Op::kList, "]");
  if (cursor_.skip("{")) return collection(Op::kDict, "}");
  if (!cursor_.skip("(")) cursor_.refuse("an expression");
  Node node = cursor_.at(")") ? Node{Op::kTuple, line} : tuple();
  cursor_.expect(")");
  return node;
}

Node ExpressionParser::collection(Op op, std::string_view closing) {
  Node node{op, cursor_.line()};
  while (!cursor_.at(closing)) {
    node.add(expression());
    if (op == Op::kDict) {
      cursor_.expect(":");
      node.add(expression());
    }
    if (!cursor_.skip(",")) break;
  }
  cursor_.expect(closing);
  return node;
}

void ExpressionParser::postfixes(Node& node) {
  while (true) {
    const int line = cursor_.line();
    if (cursor_.skip(".")) {
      const bool index = cursor_.peek().type == Lexeme::kNumber;
      const std::string& key = cursor_.expect(index ? Lexeme::kNumber : Lexeme::kName, "a name");
      node.wrap(index ? Op::kItem : Op::kAttribute, line);
      node.add(literal(index ? number_from(key) : Value::literal(key), line));
    } else if (cursor_.skip("[")) {
      subscript(node);
    } else if (cursor_.skip("(")) {
      node.wrap(Op::kCall, line);
      arguments(node);
    } else {
      return;
    }
  }
}

void ExpressionParser::subscript(Node& node) {
  const auto bound = [&] {
    return cursor_.at(":") || cursor_.at("]") ? literal(Value::none(), node.line) : expression();
  };
  node.wrap(Op::kItem, cursor_.line());
  node.add(cursor_.at(":") ? bound() : tuple());
  if (cursor_.skip(":")) {
    node.op = Op::kSlice;
    node.add(bound());
    cursor_.skip(":");
    node.add(bound());
  }
  cursor_.expect("]");
}

void ExpressionParser::filter(Node& input) {
  const int line = cursor_.line();
  input.wrap(Op::kFilter, line, cursor_.expect(Lexeme::kName, "a filter's name"));
  if (cursor_.skip("(")) arguments(input);
}

void ExpressionParser::test(Node& input) {
  const int line = cursor_.line();
  const bool negated = cursor_.skip("not");
  input.wrap(Op::kTest, line, cursor_.expect(Lexeme::kName, "a test's name"));
  const Lexeme::Type type = cursor_.peek().type;
  const bool keyword = cursor_.at("else") || cursor_.at("or") || cursor_.at("and");
  if (cursor_.skip("(")) {
    arguments(input);
  } else if ((type == Lexeme::kName && !keyword) || type == Lexeme::kString ||
             type == Lexeme::kNumber || cursor_.at("[") || cursor_.at("{")) {
    Node argument = primary();
    postfixes(argument);
    input.add(std::move(argument));
  }
  if (negated) input.wrap(Op::kNot, line);
}

void ExpressionParser::arguments(Node& call) {
  while (!cursor_.at(")")) {
    if (cursor_.at("*") || cursor_.at("**")) {
      fail("unpacking arguments with '{}' is not supported", cursor_.peek().text);
    }
    if (cursor_.peek().type == Lexeme::kName && cursor_.at("=", 1)) {
      Node keyword{Op::kNamed, cursor_.line(), cursor_.next().text};
      cursor_.next();
      keyword.add(expression());
      call.add(std::move(keyword));
    } else if (call.children.back().op == Op::kNamed) {
      cursor_.refuse("a keyword argument");
    } else {
      call.add(expression());
    }
    if (!cursor_.skip(",")) break;
  }
  cursor_.expect(")");
}

}  // namespace pd::jinja

#include "text/chat/jinja/predicates.h"

#include "text/chat/jinja/methods.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"

namespace pd::jinja {
namespace {

// A test has one of: a check of the value alone, a check against an argument, or an operator.
struct Test {
  std::string_view name;
  bool (*unary)(const Value&, Budget&) = nullptr;
  bool (*binary)(const Value&, const Value&, Budget&) = nullptr;
  std::string_view op;
};

template <Kind... kinds>
bool is_kind(const Value& value, Budget& /*budget*/) {
  return (value.is(kinds) || ...);
}

bool is_defined(const Value& value, Budget& /*budget*/) { return !value.is(Kind::kUndefined); }

template <bool wanted>
bool is_constant(const Value& value, Budget& /*budget*/) {
  return value.is(Kind::kBool) && value.is_true() == wanted;
}

// Jinja's undefined value passes for an empty sequence, and can be called (to raise an error).
bool is_iterable(const Value& value, Budget& /*budget*/) {
  return value.is_collection() || value.is_string() || value.is(Kind::kUndefined);
}

bool is_sequence(const Value& value, Budget& budget) {
  return is_iterable(value, budget) && !value.is(Kind::kView) && !value.is(Kind::kGenerator);
}

bool is_callable(const Value& value, Budget& /*budget*/) {
  if (value.is(Kind::kObject)) return value.as_object()->callable();
  return value.is(Kind::kMethod) || value.is(Kind::kUndefined);
}

template <bool upper>
bool has_case(const Value& value, Budget& budget) {
  const Value text = Value::string(to_marked(value));
  return call_method(text, upper ? "isupper" : "islower", {}, budget).is_true();
}

template <int remainder>
bool has_parity(const Value& value, Budget& budget) {
  return equal(calculate("%", value, Value::integer(2), budget), Value::integer(remainder), budget);
}

bool is_divisible(const Value& value, const Value& divisor, Budget& budget) {
  return equal(calculate("%", value, divisor, budget), Value::integer(0), budget);
}

bool is_same(const Value& value, const Value& other, Budget& budget) {
  if (!value.is(other.kind())) return false;
  return value.is_collection() ? &value.items() == &other.items() : equal(value, other, budget);
}

constexpr Test kTests[] = {
    {"boolean", is_kind<Kind::kBool>},
    {"callable", is_callable},
    {"defined", is_defined},
    {"escaped", is_kind<Kind::kMarkup>},
    {"even", has_parity<0>},
    {"false", is_constant<false>},
    {"float", is_kind<Kind::kFloat>},
    {"integer", is_kind<Kind::kInteger, Kind::kBigInteger>},
    {"iterable", is_iterable},
    {"lower", has_case<false>},
    {"mapping", is_kind<Kind::kDict>},
    {"none", is_kind<Kind::kNone>},
    {"number", is_kind<Kind::kBool, Kind::kInteger, Kind::kBigInteger, Kind::kFloat>},
    {"odd", has_parity<1>},
    {"sequence", is_sequence},
    {"string", is_kind<Kind::kString, Kind::kMarkup>},
    {"true", is_constant<true>},
    {"undefined", is_kind<Kind::kUndefined>},
    {"upper", has_case<true>},
    {.name = "divisibleby", .binary = is_divisible},
    {.name = "sameas", .binary = is_same},
    {.name = "in", .op = "in"},
    {.name = "eq", .op = "=="},
    {.name = "equalto", .op = "=="},
    {.name = "ne", .op = "!="},
    {.name = "lt", .op = "<"},
    {.name = "lessthan", .op = "<"},
    {.name = "le", .op = "<="},
    {.name = "gt", .op = ">"},
    {.name = "greaterthan", .op = ">"},
    {.name = "ge", .op = ">="},
};

const Test& find_test(std::string_view name) {
  for (const Test& test : kTests) {
    if (test.name == name || (!name.empty() && test.op == name)) return test;
  }
  fail("the test '{}' is not supported", name);
}

}  // namespace

void require_test(std::string_view name) { find_test(name); }

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments,
                Budget& budget) {
  const Test& test = find_test(name);
  budget.spend_steps(1);
  if (test.unary) {
    arguments.bind(name, {});
    return test.unary(value, budget);
  }
  const Value other = *arguments.bind(name, {"other"}, 1)[0];
  return test.binary ? test.binary(value, other, budget) : compare(test.op, value, other, budget);
}

}  // namespace pd::jinja

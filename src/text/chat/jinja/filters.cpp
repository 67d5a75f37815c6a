#include "text/chat/jinja/filters.h"

#include <cmath>

#include "text/chat/jinja/methods.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

Value as_text(const Value& value) {
  return value.is_string() ? value : Value::string(to_marked(value));
}

// An indent is given as its text, or as a number of spaces.
MarkedText indent_text(const Value& indent, Budget& budget) {
  budget.spend_bytes(indent.text_size());
  if (indent.is_string()) return indent.as_marked();
  return calculate("*", Value::literal(" "), indent, budget).as_marked();
}

Value text_method(const FilterCall& call) {
  const std::string_view method = call.name == "trim" ? "strip" : call.name;
  return call_method(as_text(call.value), method, call.arguments, call.budget);
}

Value string(const FilterCall& call) {
  call.bind({});
  return as_text(call.value);
}

Value mark_safe(const FilterCall& call) {
  call.bind({});
  const MarkedText text = to_marked(call.value);
  const bool as_it_is = call.name == "safe" || call.value.is(Kind::kMarkup);
  return Value::string(as_it_is ? text : escape_html(text), Kind::kMarkup);
}

// Unlike the method, the filter starts a word only after a space, a hyphen or a bracket.
Value title(const FilterCall& call) {
  call.bind({});
  const std::string text = to_text(call.value);
  call.budget.spend_steps(text.size());
  std::string result;
  bool starts_word = true;
  for (std::string_view rest = text; !rest.empty();) {
    const char32_t character = pop_front(rest);
    result += change_case(encode(character), starts_word ? Case::kUpper : Case::kLower);
    starts_word = is_space(character) || std::u32string_view(U"-({[<").find(character) != kNotFound;
  }
  return Value::string({std::move(result), call.value.origin()});
}

Value replace(const FilterCall& call) {
  const auto slots = call.bind({"old", "new", "count"}, 2);
  const MarkedText text = to_marked(call.value);
  const std::string from = to_text(*slots[0]);
  const MarkedText to = to_marked(*slots[1]);
  call.budget.spend_bytes(text.size() + from.size() + to.size());
  const std::int64_t count = given(slots[2]) ? slots[2]->as_integer() : -1;
  return Value::string(replace_text(text, from, to, count, call.budget));
}

Value indent(const FilterCall& call) {
  const auto slots = call.bind({"width", "first", "blank"});
  const MarkedText margin = indent_text(slots[0].value_or(Value::integer(4)), call.budget);
  const MarkedText line_end("\n", Origin::kTemplate);
  MarkedText text = call.value.as_marked();
  append(text, line_end);
  const Value lines = call_method(Value::string(std::move(text)), "splitlines", {}, call.budget);
  MarkedText result;
  bool first = true;
  for (const Value& line : lines.items()) {
    if (!first) append(result, line_end);
    if (first ? enabled(slots[1]) : line.is_true() || enabled(slots[2])) append(result, margin);
    append(result, line.as_marked());
    first = false;
  }
  return Value::string(std::move(result), call.value.kind());
}

Value format(const FilterCall& call) {
  const auto& [positional, named] = call.arguments;
  if (!positional.empty() && !named.empty()) fail("'format' takes values by place or by name");
  Values keys;
  Values values;
  for (const auto& [name, value] : named) {
    keys.push_back(Value::literal(name));
    values.push_back(value);
  }
  const Value filling = named.empty() ? Value::sequence(positional, Kind::kTuple)
                                      : make_dict(keys, values, call.budget);
  return calculate("%", as_text(call.value), filling, call.budget);
}

// transformers replaces Jinja's filter, which escapes HTML, with this one.
Value tojson(const FilterCall& call) {
  const auto slots = call.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ascii_only = enabled(slots[0]), .sort_keys = enabled(slots[3])};
  if (given(slots[1])) {
    style.indent = indent_text(*slots[1], call.budget).text();
    style.item_separator = ",";
  }
  if (given(slots[2])) {
    const Values separators = slots[2]->iterate(call.budget);
    if (separators.size() != 2) fail("'tojson' needs two separators");
    call.budget.spend_bytes(separators[0].text_size() + separators[1].text_size());
    style.item_separator = separators[0].as_string();
    style.key_separator = separators[1].as_string();
  }
  std::string text = to_json(call.value, style, call.budget);
  // Whoever wrote the value, JSON is data.
  return Value::string({std::move(text), Origin::kInput});
}

Value or_default(const FilterCall& call) {
  const auto slots = call.bind({"default_value", "boolean"});
  const bool missing = enabled(slots[1]) ? !call.value.is_true() : call.value.is(Kind::kUndefined);
  return missing ? slots[0].value_or(Value::literal("")) : call.value;
}

std::optional<double> real_of(const FilterCall& call) {
  const Value& value = call.value;
  if (value.is(Kind::kUndefined) || value.is(Kind::kBigInteger)) value.refuse("a number");
  if (value.is_number()) return value.as_real();
  call.budget.spend_steps(8 + value.text_size() / 8);
  return value.is_string() ? parse_real(value.as_string()) : std::nullopt;
}

Value to_float(const FilterCall& call) {
  const auto slots = call.bind({"default"});
  const std::optional<double> real = real_of(call);
  return real ? Value::real(*real) : slots[0].value_or(Value::real(0));
}

Value to_int(const FilterCall& call) {
  const auto slots = call.bind({"default", "base"});
  if (call.value.is_integer()) return Value::integer(call.value.as_integer());
  if (call.value.is_string()) {
    const std::int64_t base = slots[1] ? slots[1]->as_integer() : 10;
    if (base < 2 || base > 36) fail("'int' with base {} is not supported", base);
    std::string_view digits = call.value.as_string();
    if (digits.starts_with(base == 16 ? "0x" : base == 8 ? "0o" : base == 2 ? "0b" : "  ")) {
      digits.remove_prefix(2);
    }
    if (const auto integer = parse_integer(digits, base)) return Value::integer(*integer);
  }
  const std::optional<double> real = real_of(call);
  return real ? Value::integer(truncate(Value::real(*real))) : slots[0].value_or(Value::integer(0));
}

Value absolute(const FilterCall& call) {
  call.bind({});
  const int sign = std::signbit(call.value.as_real()) ? -1 : 1;
  return calculate("*", call.value, Value::integer(sign), call.budget);
}

Value round(const FilterCall& call) {
  const auto slots = call.bind({"precision", "method"});
  const std::int64_t places = slots[0] ? slots[0]->as_integer() : 0;
  const std::string method = slots[1] ? slots[1]->as_string() : "common";
  const double value = call.value.as_real();
  if (places < 0 || places > 100) fail("'round' to {} places is not supported", places);
  if (method == "common") {
    if (call.value.is_integer()) return Value::integer(call.value.as_integer());
    // Going through decimal digits rounds the exact value, as Python does.
    call.budget.spend_steps(16);
    return Value::real(parse_real(fmt::format("{:.{}f}", value, places)).value_or(value));
  }
  if (method != "ceil" && method != "floor") fail("'round' has no method '{}'", method);
  const double scale = std::pow(10.0, places);
  const double whole = method == "ceil" ? std::ceil(value * scale) : std::floor(value * scale);
  return Value::real(whole == 0 ? 0 : whole / scale);
}

constexpr Filter kScalarFilters[] = {
    {"abs", absolute},      {"capitalize", text_method},
    {"d", or_default},      {"default", or_default},
    {"e", mark_safe},       {"escape", mark_safe},
    {"float", to_float},    {"format", format},
    {"indent", indent},     {"int", to_int},
    {"lower", text_method}, {"replace", replace},
    {"round", round},       {"safe", mark_safe},
    {"string", string},     {"title", title},
    {"tojson", tojson},     {"trim", text_method},
    {"upper", text_method},
};

const Filter& find_filter(std::string_view name) {
  for (const auto table : {std::span<const Filter>(kScalarFilters), collection_filters()}) {
    for (const Filter& filter : table) {
      if (filter.name == name) return filter;
    }
  }
  fail("the filter '{}' is not supported", name);
}

}  // namespace

void require_filter(std::string_view name) { find_filter(name); }

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments,
                   Budget& budget) {
  Value result = find_filter(name).function({name, value, arguments, budget});
  budget.spend_bytes(kBytesPerStep + value.text_size() + result.text_size());
  return result;
}

}  // namespace pd::jinja

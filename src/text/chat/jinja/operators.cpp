#include "text/chat/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>
#include <numeric>

#include "text/chat/jinja/formatting.h"
#include "text/chat/jinja/methods.h"
#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

[[noreturn]] void refuse_operands(std::string_view op, const Value& left, const Value& right) {
  if (left.is(Kind::kUndefined)) left.refuse("a defined operand");
  if (right.is(Kind::kUndefined)) right.refuse("a defined operand");
  fail("cannot apply '{}' to {} and {}", op, left.type_name(), right.type_name());
}

bool is_list_or_tuple(const Value& value) {
  return value.is(Kind::kList) || value.is(Kind::kTuple);
}

std::partial_ordering order_of(const Value& left, const Value& right, Budget& budget) {
  budget.spend_bytes(kBytesPerStep + std::min(left.text_size(), right.text_size()));
  if (left.is_integer() && right.is_integer()) return left.as_integer() <=> right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_real() <=> right.as_real();
  if (left.is_string() && right.is_string())
    return left.as_string().compare(right.as_string()) <=> 0;
  if (!is_list_or_tuple(left) || !right.is(left.kind())) refuse_operands("<", left, right);
  const Values& first = left.items();
  const Values& second = right.items();
  for (std::size_t at = 0; at < std::min(first.size(), second.size()); ++at) {
    if (!equal(first[at], second[at], budget)) return order_of(first[at], second[at], budget);
  }
  return first.size() <=> second.size();
}

std::size_t index_of(const Values& items, const Value& wanted, Budget& budget) {
  for (std::size_t at = 0; at < items.size(); ++at) {
    if (equal(items[at], wanted, budget)) return at;
  }
  return kNotFound;
}

bool is_hashable(const Value& key) {
  return !key.is(Kind::kList) && !key.is(Kind::kDict) && !key.is(Kind::kView);
}

bool contains(const Value& whole, const Value& part, Budget& budget) {
  if (whole.is_string()) {
    budget.spend_bytes(whole.text_size());
    return find_text(whole.as_string(), part.as_string(), budget) != kNotFound;
  }
  if (whole.is(Kind::kDict)) return find_entry(whole, part, budget) != nullptr;
  return index_of(whole.iterate(budget), part, budget) != kNotFound;
}

std::int64_t calculate_integer(std::string_view op, std::int64_t left, std::int64_t right) {
  std::int64_t result = 1;
  bool overflow = false;
  if (op == "+") {
    overflow = __builtin_add_overflow(left, right, &result);
  } else if (op == "-") {
    overflow = __builtin_sub_overflow(left, right, &result);
  } else if (op == "*") {
    overflow = __builtin_mul_overflow(left, right, &result);
  } else if (op == "**") {
    for (; right > 0; right /= 2) {
      if (right % 2 != 0) result = calculate_integer("*", result, left);
      if (right > 1) left = calculate_integer("*", left, left);
    }
  } else if (right == -1) {  // The one divisor with which C++ can overflow.
    result = op == "%" ? 0 : calculate_integer("-", 0, left);
  } else {
    // C++ rounds a quotient towards zero, and Python rounds it down.
    const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    result = op == "%" ? left % right + (rounded_up ? right : 0) : left / right - rounded_up;
  }
  if (overflow) fail("an integer is over the limit of 64 bits");
  return result;
}

double calculate_real(std::string_view op, double left, double right) {
  if (op == "+") return left + right;
  if (op == "-") return left - right;
  if (op == "*") return left * right;
  if (op == "/") return left / right;
  if (op == "**") {
    const double power = std::pow(left, right);
    if (!std::isfinite(power)) fail("{} ** {} is not a finite number", left, right);
    return power;
  }
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == "%" ? std::copysign(remainder, right) : std::round((left - remainder) / right);
}

Value join_strings(const Value& left, const Value& right) {
  const Kind kind = left.is(right.kind()) ? left.kind() : Kind::kMarkup;
  MarkedText text;
  for (const Value* side : {&left, &right}) {
    side->is(kind) ? append(text, side->as_marked()) : append(text, escape_html(side->as_marked()));
  }
  return Value::string(std::move(text), kind);
}

Value repeat(const Value& value, std::int64_t times, Budget& budget) {
  const std::size_t size = value.is_string() ? value.text_size() : value.items().size();
  if (size == 0 || times < 0) times = 0;
  check_size(times, value.is_string() ? size : size * kItemBytes);
  if (value.is_string()) {
    MarkedText text;
    while (times-- > 0) text.append(value.as_marked());
    return Value::string(std::move(text), value.kind());
  }
  budget.spend_steps(times * size);
  Values items;
  while (times-- > 0) items.insert(items.end(), value.items().begin(), value.items().end());
  return Value::sequence(std::move(items), value.kind());
}

Value calculate_unpaid(std::string_view op, const Value& left, const Value& right, Budget& budget) {
  if (left.is_number() && right.is_number()) {
    if ((op[0] == '/' || op == "%") && !right.is_true()) fail("division by zero");
    if (left.is_integer() && right.is_integer() && op != "/" &&
        (op != "**" || right.as_integer() >= 0)) {
      return Value::integer(calculate_integer(op, left.as_integer(), right.as_integer()));
    }
    return Value::real(calculate_real(op, left.as_real(), right.as_real()));
  }
  if (op == "+" && left.is_string() && right.is_string()) return join_strings(left, right);
  if (op == "+" && is_list_or_tuple(left) && right.is(left.kind())) {
    Values items = left.iterate(budget);
    for (Value& item : right.iterate(budget)) items.push_back(std::move(item));
    return Value::sequence(std::move(items), left.kind());
  }
  if (op == "%" && left.is_string()) {
    budget.spend_bytes(left.text_size());
    return Value::string(format_percent(left.as_marked(), right, budget));
  }
  if (op == "*" && (left.is_integer() || right.is_integer())) {
    const Value& repeated = left.is_integer() ? right : left;
    if (repeated.is_string() || is_list_or_tuple(repeated)) {
      return repeat(repeated, (left.is_integer() ? left : right).as_integer(), budget);
    }
  }
  refuse_operands(op, left, right);
}

}  // namespace

bool equal(const Value& left, const Value& right, Budget& budget) {
  budget.spend_bytes(kBytesPerStep / 4);
  if (left.is_number() && right.is_number()) return std::is_eq(order_of(left, right, budget));
  if (left.is_string() && right.is_string()) {
    if (left.text_size() != right.text_size()) return false;
    budget.spend_bytes(left.text_size());
    return left.as_string() == right.as_string();
  }
  if (!left.is(right.kind())) return false;
  if (left.is(Kind::kNone) || left.is(Kind::kUndefined)) return true;
  if (left.is(Kind::kBigInteger)) return left.as_string() == right.as_string();
  if (left.is(Kind::kObject)) return left.as_object() == right.as_object();
  const Values& items = left.items();
  if (left.is(Kind::kGenerator)) return &items == &right.items();
  if (items.size() != right.items().size()) return false;
  const bool dict = left.is(Kind::kDict);
  for (std::size_t at = 0; at < items.size(); ++at) {
    const Value* other = dict ? find_entry(right, items[at], budget) : &right.items()[at];
    if (!other || !equal(dict ? left.values()[at] : items[at], *other, budget)) return false;
  }
  return true;
}

bool compare(std::string_view op, const Value& left, const Value& right, Budget& budget) {
  if (op == "==" || op == "!=") return equal(left, right, budget) == (op == "==");
  if (op == "in" || op == "not in") return contains(right, left, budget) == (op == "in");
  const std::partial_ordering order = order_of(left, right, budget);
  if (std::is_eq(order)) return op.ends_with('=');
  return op.starts_with('<') ? std::is_lt(order) : std::is_gt(order);
}

Value calculate(std::string_view op, const Value& left, const Value& right, Budget& budget) {
  Value result = calculate_unpaid(op, left, right, budget);
  budget.spend_bytes(result.text_size());
  return result;
}

std::int64_t truncate(const Value& number) {
  if (number.is_integer()) return number.as_integer();
  if (!(std::abs(number.as_real()) < 0x1p63)) fail("an integer is over the limit of 64 bits");
  return static_cast<std::int64_t>(number.as_real());
}

std::vector<std::size_t> sorted_order(const Values& keys, bool reverse, Budget& budget) {
  std::vector<std::size_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t first, std::size_t second) {
    const std::partial_ordering found = order_of(keys[first], keys[second], budget);
    if (found == std::partial_ordering::unordered) fail("cannot sort NaN");
    return reverse ? std::is_gt(found) : std::is_lt(found);
  });
  return order;
}

const Value* find_entry(const Value& dict, const Value& key, Budget& budget) {
  if (!is_hashable(key)) key.refuse("a key");
  const Values& values = dict.values();
  const std::size_t at = index_of(dict.items(), key, budget);
  return at == kNotFound ? nullptr : &values[at];
}

Value make_dict(const Values& keys, const Values& values, Budget& budget) {
  Values kept_keys;
  Values kept_values;
  for (std::size_t at = 0; at < keys.size(); ++at) {
    if (!is_hashable(keys[at])) keys[at].refuse("a key");
    if (const std::size_t old = index_of(kept_keys, keys[at], budget); old != kNotFound) {
      kept_values[old] = values[at];
    } else {
      kept_keys.push_back(keys[at]);
      kept_values.push_back(values[at]);
    }
  }
  return Value::dict(std::move(kept_keys), std::move(kept_values));
}

Values dict_items(const Value& dict, Budget& budget) {
  budget.spend_steps(4 * dict.values().size());
  Values pairs;
  for (std::size_t at = 0; at < dict.values().size(); ++at) {
    pairs.push_back(Value::sequence({dict.items()[at], dict.values()[at]}, Kind::kTuple));
  }
  return pairs;
}

Value get_attribute(const Value& value, const Value& name, Budget& budget) {
  budget.spend_bytes(name.text_size());
  if (value.is(Kind::kUndefined)) value.refuse("something with attributes");
  if (value.is(Kind::kObject)) return value.as_object()->attribute(name.as_string());
  if (has_method(value, name.as_string())) return Value::sequence({value, name}, Kind::kMethod);
  const Value* entry = value.is(Kind::kDict) ? find_entry(value, name, budget) : nullptr;
  return entry ? *entry : Value::undefined(name.as_string());
}

Value get_item(const Value& value, const Value& key, Budget& budget) {
  if (value.is(Kind::kUndefined)) value.refuse("something with items");
  if (value.is(Kind::kDict) && is_hashable(key)) {
    if (const Value* entry = find_entry(value, key, budget)) return *entry;
  }
  if (key.is_string()) return get_attribute(value, key, budget);
  if (!key.is_integer()) return {};
  if (value.is_string() || value.is_sequence()) {
    budget.spend_bytes(value.text_size());
    const auto size = static_cast<std::int64_t>(value.length());
    const std::int64_t at = key.as_integer() + (key.as_integer() < 0 ? size : 0);
    if (at >= 0 && at < size) {
      if (value.is_sequence()) return value.items()[at];
      std::string_view rest = value.as_string();
      rest.remove_prefix(byte_offset(rest, at));
      return Value::string(value.as_marked().part(take_front(rest)), value.kind());
    }
  }
  return Value::undefined(fmt::format("item {}", key.as_integer()));
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step,
                Budget& budget) {
  if (!value.is_string() && !value.is_sequence()) value.refuse("a string or a list to slice");
  budget.spend_bytes(2 * value.text_size());
  const auto size = static_cast<std::int64_t>(value.length());
  const std::int64_t stride =
      step.is(Kind::kNone) ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  if (stride == 0) fail("the step of a slice cannot be zero");
  const std::int64_t lowest = stride < 0 ? -1 : 0;
  const std::int64_t highest = size + lowest;
  const auto bound = [&](const Value& index, std::int64_t absent) {
    if (index.is(Kind::kNone)) return absent;
    return std::clamp(index.as_integer() + (index.as_integer() < 0 ? size : 0), lowest, highest);
  };
  const std::int64_t first = bound(start, stride < 0 ? highest : lowest);
  const std::int64_t last = bound(stop, stride < 0 ? lowest : highest);

  if (value.is_sequence()) {
    Values items;
    for (std::int64_t at = first; stride < 0 ? at > last : at < last; at += stride) {
      items.push_back(value.items()[at]);
    }
    budget.spend_steps(items.size());
    return Value::sequence(std::move(items), value.kind());
  }
  std::string_view rest = value.as_string();
  const std::size_t split = byte_offset(rest, first - lowest);
  rest = stride < 0 ? rest.substr(0, split) : rest.substr(split);
  MarkedText text;
  for (std::int64_t at = 0; at < (stride < 0 ? first - last : last - first); ++at) {
    const std::string_view character = stride < 0 ? take_back(rest) : take_front(rest);
    if (at % stride == 0) text.append(value.as_marked(), character);
  }
  return Value::string(std::move(text), value.kind());
}

}  // namespace pd::jinja

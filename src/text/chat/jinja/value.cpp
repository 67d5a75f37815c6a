#include "text/chat/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "text/chat/jinja/strings.h"

namespace pd::jinja {

struct Value::Container {
  Values items;
  Values values;
  int depth = 1;
  std::size_t bytes = 0;  // with a shared part counted each time it occurs
  std::size_t taken = 0;  // from a generator
};

// Out of line, because inlining these at every use doubles the time to compile the engine.
Value::Value() = default;
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value Value::undefined(std::string_view name) {
  return literal(std::string(name), Kind::kUndefined);
}

Value Value::none() {
  Value result;
  result.kind_ = Kind::kNone;
  return result;
}

Value Value::boolean(bool value) {
  Value result = integer(value);
  result.kind_ = Kind::kBool;
  return result;
}

Value Value::integer(std::int64_t value) {
  Value result;
  result.kind_ = Kind::kInteger;
  result.bits_ = value;
  return result;
}

Value Value::real(double value) {
  Value result = integer(std::bit_cast<std::int64_t>(value));
  result.kind_ = Kind::kFloat;
  return result;
}

Value Value::literal(std::string text, Kind kind) {
  return string({std::move(text), Origin::kTemplate}, kind);
}

Value Value::string(MarkedText text, Kind kind) {
  check_size(text.size());
  Value result;
  result.kind_ = kind;
  result.data_ = std::make_shared<MarkedText>(std::move(text));
  return result;
}

Value Value::sequence(Values items, Kind kind) { return container(kind, std::move(items), {}); }

Value Value::dict(Values keys, Values values) {
  return container(Kind::kDict, std::move(keys), std::move(values));
}

Value Value::container(Kind kind, Values items, Values values) {
  auto made = std::make_shared<Container>(Container{std::move(items), std::move(values)});
  for (const Values* part : {&made->items, &made->values}) {
    for (const Value& item : *part) {
      made->bytes += kItemBytes + item.text_size();
      if (item.is_collection() || item.is(Kind::kMethod)) {
        made->bytes += item.contents().bytes;
        made->depth = std::max(made->depth, item.contents().depth + 1);
      }
    }
  }
  check_size(made->bytes);
  if (made->depth > kMaxValueDepth) {
    fail("the nesting of a value is over the limit of {} levels", kMaxValueDepth);
  }
  Value result;
  result.kind_ = kind;
  result.data_ = std::move(made);
  return result;
}

Value Value::object(const std::shared_ptr<Object>& object) {
  Value result;
  result.kind_ = Kind::kObject;
  result.data_ = std::make_shared<std::weak_ptr<Object>>(object);
  return result;
}

bool Value::is_true() const {
  if (is(Kind::kUndefined) || is(Kind::kNone)) return false;
  if (is_number()) return as_real() != 0;
  if (is_string()) return !as_string().empty();
  return !is_collection() || is(Kind::kGenerator) || !items().empty();
}

std::string_view Value::type_name() const {
  static constexpr std::array kNames = {
      "undefined", "none",  "bool",  "int",       "int over 64 bits", "float", "str",    "str",
      "list",      "tuple", "range", "dict view", "generator",        "dict",  "method", "object"};
  return kNames[static_cast<std::size_t>(kind_)];
}

std::int64_t Value::as_integer() const {
  if (!is_integer()) refuse("an integer");
  return bits_;
}

double Value::as_real() const {
  if (!is_number()) refuse("a number");
  return is_integer() ? static_cast<double>(bits_) : std::bit_cast<double>(bits_);
}

const std::string& Value::as_string() const { return as_marked().text(); }

const MarkedText& Value::as_marked() const {
  if (!is_string() && !is(Kind::kBigInteger)) refuse("a string");
  return *static_cast<const MarkedText*>(data_.get());
}

std::shared_ptr<Object> Value::as_object() const {
  if (!is(Kind::kObject)) refuse("a namespace, a macro or a function");
  std::shared_ptr<Object> object = static_cast<const std::weak_ptr<Object>*>(data_.get())->lock();
  if (!object) fail("using a macro or a loop after its block has ended is not supported");
  return object;
}

Value::Container& Value::contents() const {
  if (!is_collection() && !is(Kind::kMethod)) refuse("a collection");
  return *static_cast<Container*>(data_.get());
}

const Values& Value::items() const { return contents().items; }

const Values& Value::values() const {
  if (!is(Kind::kDict)) refuse("a dict");
  return contents().values;
}

std::size_t Value::length() const {
  if (is(Kind::kUndefined)) return 0;
  if (is_string()) return count_characters(as_string());
  if (!is_collection() || is(Kind::kGenerator)) refuse("something with a length");
  return items().size();
}

Origin Value::origin() const {
  if (is_string()) return as_marked().origin();
  Origin least_trusted = Origin::kTemplate;
  if (!is_collection()) return least_trusted;
  for (const Values* part : {&contents().items, &contents().values}) {
    for (const Value& item : *part) least_trusted = std::max(least_trusted, item.origin());
  }
  return least_trusted;
}

Values Value::iterate(Budget& budget, std::size_t most) const {
  Values result;
  if (is(Kind::kUndefined)) return result;
  if (is_string()) {
    for (std::string_view rest = as_string(); !rest.empty() && result.size() < most;) {
      check_size(result.size(), kItemBytes);
      budget.spend_steps(2);
      result.push_back(string(as_marked().part(take_front(rest))));
    }
    return result;
  }
  if (!is_collection()) refuse("something iterable");
  Container& source = contents();
  const std::size_t count = std::min(most, source.items.size() - source.taken);
  budget.spend_steps(count);
  result.assign(source.items.begin() + source.taken, source.items.begin() + source.taken + count);
  if (is(Kind::kGenerator)) source.taken += count;
  return result;
}

void Value::refuse(std::string_view wanted) const {
  if (is(Kind::kUndefined) && data_) {
    fail("'{}' is undefined", static_cast<const MarkedText*>(data_.get())->text());
  }
  fail("expected {}, but got {}", wanted, type_name());
}

std::vector<std::optional<Value>> Arguments::bind(std::string_view callee,
                                                  std::initializer_list<std::string_view> names,
                                                  std::size_t required) const {
  if (positional.size() > names.size()) {
    fail("'{}' takes at most {} arguments", callee, names.size());
  }
  std::vector<std::optional<Value>> slots(positional.begin(), positional.end());
  slots.resize(names.size());
  for (const auto& [name, value] : named) {
    const std::size_t at = std::find(names.begin(), names.end(), name) - names.begin();
    if (at == names.size() || slots[at]) fail("'{}' got an unexpected argument '{}'", callee, name);
    slots[at] = value;
  }
  for (std::size_t at = 0; at < required; ++at) {
    if (!slots[at]) fail("'{}' needs the argument '{}'", callee, names.begin()[at]);
  }
  return slots;
}

void Object::assign(std::string_view name, const Value& /*value*/) {
  fail("cannot set '{}' on something that is not a namespace", name);
}

Value Object::call(const Arguments& /*arguments*/) { fail("this object cannot be called"); }

Value Object::call_method(std::string_view name, const Arguments& arguments) {
  return attribute(name).as_object()->call(arguments);
}

}  // namespace pd::jinja

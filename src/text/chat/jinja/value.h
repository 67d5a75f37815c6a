#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/chat/jinja/limits.h"
#include "text/marked_text.h"

namespace pd::jinja {

// The Python types that a template can tell apart.
enum class Kind {
  kUndefined,
  kNone,
  kBool,
  kInteger,
  kBigInteger,  // above the range of int64: it can be printed, but not computed with
  kFloat,
  kString,
  kMarkup,  // a string marked safe, which HTML-escapes what is added to it
  kList,
  kTuple,
  kRange,
  kView,       // the keys, values or items of a dict
  kGenerator,  // from map, select and the like: always true, without a length, and read only once
  kDict,
  kMethod,  // its items are the receiver and the name
  kObject,
};

class Object;
class Value;
using Values = std::vector<Value>;
using NamedValues = std::vector<std::pair<std::string, Value>>;

// An immutable value that is cheap to copy. Containers are limited in depth and in expanded size,
// so walking one is always safe. Accessors throw Error when the value is of another kind.
class Value {
 public:
  Value();  // undefined
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  static Value undefined(std::string_view name);  // `name` is for the error that using it gives
  static Value none();
  static Value boolean(bool value);
  static Value integer(std::int64_t value);
  static Value real(double value);
  // Both take valid UTF-8. Only what owes nothing to another value is a literal.
  static Value string(MarkedText text, Kind kind = Kind::kString);
  static Value literal(std::string text, Kind kind = Kind::kString);
  static Value sequence(Values items, Kind kind = Kind::kList);
  static Value dict(Values keys, Values values);  // The keys are distinct.
  // Does not keep `object` alive, so no cycle of owners can form.
  static Value object(const std::shared_ptr<Object>& object);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integer() const { return is(Kind::kInteger) || is(Kind::kBool); }
  bool is_number() const { return is_integer() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString) || is(Kind::kMarkup); }
  bool is_sequence() const { return kind_ >= Kind::kList && kind_ <= Kind::kRange; }
  bool is_collection() const { return kind_ >= Kind::kList && kind_ <= Kind::kDict; }
  bool is_true() const;
  std::string_view type_name() const;

  std::int64_t as_integer() const;
  double as_real() const;
  const std::string& as_string() const;  // or a big integer's digits
  const MarkedText& as_marked() const;   // the same
  std::shared_ptr<Object> as_object() const;
  const Values& items() const;   // or a dict's keys
  const Values& values() const;  // of a dict

  // The bytes of a string, and 0 for anything else.
  std::size_t text_size() const { return is_string() ? as_string().size() : 0; }
  std::size_t length() const;  // Python's len
  Origin origin() const;       // of the least trusted text anywhere in it
  // What a loop over this value sees. It uses up the first `most` items of a generator.
  Values iterate(Budget& budget, std::size_t most = SIZE_MAX) const;

  // Throws Error: this value is not the `wanted` kind of thing, or is undefined.
  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  struct Container;
  static Value container(Kind kind, Values items, Values values);
  Container& contents() const;

  Kind kind_ = Kind::kUndefined;
  std::int64_t bits_ = 0;       // of a number
  std::shared_ptr<void> data_;  // a MarkedText, a Container or a weak pointer to an Object
};

struct Arguments {
  Values positional;
  NamedValues named;

  // One slot for each of `names`, empty where nothing was passed. Throws Error, naming `callee`,
  // for an argument that fits no slot, or if one of the first `required` slots is empty.
  std::vector<std::optional<Value>> bind(std::string_view callee,
                                         std::initializer_list<std::string_view> names,
                                         std::size_t required = 0) const;
};

// Whether an optional argument was passed and is not None, and whether it was passed and is true.
inline bool given(const std::optional<Value>& slot) { return slot && !slot->is(Kind::kNone); }
inline bool enabled(const std::optional<Value>& slot) { return slot && slot->is_true(); }

// Something with an identity: a namespace, a loop, a macro or a global function.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value attribute(std::string_view name) { return Value::undefined(name); }
  virtual void assign(std::string_view name, const Value& value);
  virtual bool callable() const { return false; }
  virtual Value call(const Arguments& arguments);
  virtual Value call_method(std::string_view name, const Arguments& arguments);
};

}  // namespace pd::jinja

#include "text/chat/jinja/globals.h"

#include <functional>
#include <map>

#include "text/chat/jinja/formatting.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"

namespace pd::jinja {
namespace {

using Body = std::function<Value(const Arguments&)>;

class Function : public Object {
 public:
  explicit Function(Body body) : body_(std::move(body)) {}
  bool callable() const override { return true; }
  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  Body body_;
};

class Namespace : public Object {
 public:
  Value attribute(std::string_view name) override {
    // The sandbox hides names that start with an underscore.
    const auto found = name.starts_with('_') ? members_.end() : members_.find(name);
    return found == members_.end() ? Value::undefined(name) : found->second;
  }
  void assign(std::string_view name, const Value& value) override {
    members_[std::string(name)] = value;
  }

 private:
  std::map<std::string, Value, std::less<>> members_;
};

Value range(const Arguments& arguments, Budget& budget) {
  const auto slots = arguments.bind("range", {"start", "stop", "step"}, 1);
  const std::int64_t stop = (slots[1] ? slots[1] : slots[0])->as_integer();
  const std::int64_t step = slots[2] ? slots[2]->as_integer() : 1;
  if (step == 0) fail("the step of a range cannot be zero");
  Values items;
  for (std::int64_t at = slots[1] ? slots[0]->as_integer() : 0; step > 0 ? at < stop : at > stop;) {
    if (items.size() == kMaxRange) fail("a range is over the limit of {} items", kMaxRange);
    items.push_back(Value::integer(at));
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  budget.spend_steps(items.size());
  return Value::sequence(std::move(items), Kind::kRange);
}

Value dict(const Arguments& arguments, Budget& budget) {
  if (arguments.positional.size() > 1) fail("'dict' takes at most one argument without a name");
  Values keys;
  Values values;
  for (const Value& source : arguments.positional) {
    const Values pairs =
        source.is(Kind::kDict) ? dict_items(source, budget) : source.iterate(budget);
    for (const Value& pair : pairs) {
      const Values both = pair.iterate(budget);
      if (both.size() != 2) fail("'dict' needs pairs of a key and a value");
      keys.push_back(both[0]);
      values.push_back(both[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) {
    keys.push_back(Value::literal(name));
    values.push_back(value);
  }
  return make_dict(keys, values, budget);
}

std::shared_ptr<Object> make_namespace(const Value& members, Budget& budget) {
  budget.spend_steps(4);
  auto made = std::make_shared<Namespace>();
  for (std::size_t at = 0; at < members.length(); ++at) {
    budget.spend_bytes(members.items()[at].text_size());
    made->assign(members.items()[at].as_string(), members.values()[at]);
  }
  return made;
}

}  // namespace

Globals::Globals(Budget& budget) {
  const auto define = [&](const char* name, Body body) {
    functions_.emplace_back(name, keep(std::make_shared<Function>(std::move(body))));
  };
  define("range", [&budget](const Arguments& arguments) { return range(arguments, budget); });
  define("dict", [&budget](const Arguments& arguments) { return dict(arguments, budget); });
  define("namespace", [this, &budget](const Arguments& arguments) {
    return keep(make_namespace(dict(arguments, budget), budget));
  });
  define("raise_exception", [](const Arguments& arguments) -> Value {
    throw Raised(to_text(*arguments.bind("raise_exception", {"message"}, 1)[0]));
  });
  define("strftime_now", [&budget](const Arguments& arguments) {
    const Value format = *arguments.bind("strftime_now", {"format"}, 1)[0];
    budget.spend_bytes(format.text_size());
    return Value::string({format_now(format.as_string(), budget), format.origin()});
  });
}

Value Globals::keep(std::shared_ptr<Object> object) {
  return Value::object(objects_.emplace_back(std::move(object)));
}

}  // namespace pd::jinja

#include "text/chat/jinja/loop.h"

#include "text/chat/jinja/operators.h"

namespace pd::jinja {

bool Loop::reaches(std::size_t count) {
  while (accepted_.size() < count && examined_ < candidates_.size()) {
    const Value& candidate = candidates_[examined_++];
    if (condition_(candidate)) accepted_.push_back(candidate);
  }
  return accepted_.size() >= count;
}

std::optional<Value> Loop::advance() {
  if (!reaches(round_ + 1)) return std::nullopt;
  return accepted_[round_++];
}

Value Loop::attribute(std::string_view name) {
  if (name == "index") return Value::integer(round_);
  if (name == "index0") return Value::integer(round_ - 1);
  if (name == "first") return Value::boolean(round_ == 1);
  if (name == "last") return Value::boolean(!reaches(round_ + 1));
  if (name == "previtem" && round_ > 1) return accepted_[round_ - 2];
  if (name == "nextitem" && reaches(round_ + 1)) return accepted_[round_];
  if (name == "depth" || name == "depth0") return Value::integer(name == "depth");
  if (name == "length" || name == "revindex" || name == "revindex0") {
    reaches(SIZE_MAX);
    if (name == "length") return Value::integer(accepted_.size());
    return Value::integer(accepted_.size() - round_ + (name == "revindex"));
  }
  return Value::undefined(name);
}

Value Loop::call_method(std::string_view name, const Arguments& arguments) {
  const Values& values = arguments.positional;
  if (name == "cycle" && !values.empty()) return values[(round_ - 1) % values.size()];
  if (name != "changed") fail("this call of 'loop.{}' is not supported", name);
  const Value seen = Value::sequence(values);
  return Value::boolean(!equal(std::exchange(last_seen_, seen), seen, budget_));
}

}  // namespace pd::jinja

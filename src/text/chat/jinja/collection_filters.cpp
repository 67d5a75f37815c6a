#include <algorithm>

#include "text/chat/jinja/filters.h"
#include "text/chat/jinja/methods.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/predicates.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

using Slot = std::optional<Value>;

Value generator(Values items) { return Value::sequence(std::move(items), Kind::kGenerator); }

// What `path`, such as "function.name" or 0, leads to from each item. No path leads to the item.
Values follow(Values items, const Slot& path, Budget& budget, const Slot& fallback = {}) {
  if (!given(path)) return items;
  const Value keys = path->is_string()
                         ? call_method(*path, "split", {{Value::literal(".")}}, budget)
                         : Value::sequence({*path});
  for (Value key : keys.items()) {
    if (key.is_string() && call_method(key, "isdigit", {}, budget).is_true()) {
      key = apply_filter("int", key, {}, budget);
    }
    budget.spend_steps(2 * items.size());
    for (Value& item : items) {
      item = get_item(item, key, budget);
      if (given(fallback) && item.is(Kind::kUndefined)) item = *fallback;
    }
  }
  return items;
}

// What the items are compared by.
Values keys_of(const Values& items, const Slot& case_sensitive, const Slot& path, Budget& budget) {
  Values keys = follow(items, path, budget);
  for (Value& key : keys) {
    if (key.is_string() && !enabled(case_sensitive)) key = call_method(key, "lower", {}, budget);
  }
  return keys;
}

Value sorted_by(const Values& items, const Values& keys, const Slot& reverse, Budget& budget) {
  Values result;
  for (const std::size_t at : sorted_order(keys, enabled(reverse), budget)) {
    result.push_back(items[at]);
  }
  return Value::sequence(std::move(result));
}

// The call's arguments without the first `count`.
Arguments arguments_after(const FilterCall& call, std::size_t count) {
  const Values& positional = call.arguments.positional;
  if (positional.size() < count) fail("'{}' needs more arguments", call.name);
  return {Values(positional.begin() + count, positional.end()), call.arguments.named};
}

Value length(const FilterCall& call) {
  call.bind({});
  return Value::integer(call.value.length());
}

Value list(const FilterCall& call) {
  call.bind({});
  return Value::sequence(call.value.iterate(call.budget));
}

Value first(const FilterCall& call) {
  call.bind({});
  const Values items = call.value.iterate(call.budget, 1);
  return items.empty() ? Value::undefined("the first item") : items[0];
}

Value last(const FilterCall& call) {
  call.bind({});
  if (call.value.length() == 0) return Value::undefined("the last item");
  if (call.value.is_string()) return get_item(call.value, Value::integer(-1), call.budget);
  return call.value.items().back();
}

Value reverse(const FilterCall& call) {
  call.bind({});
  if (call.value.is_string()) {
    return get_slice(call.value, Value::none(), Value::none(), Value::integer(-1), call.budget);
  }
  Values items = call.value.iterate(call.budget);
  std::reverse(items.begin(), items.end());
  const bool was_generator = call.value.is(Kind::kGenerator);
  return Value::sequence(std::move(items), was_generator ? Kind::kList : Kind::kGenerator);
}

Value pairs(const FilterCall& call) {
  call.bind({});
  return generator(call.value.is(Kind::kUndefined) ? Values()
                                                   : dict_items(call.value, call.budget));
}

Value join(const FilterCall& call) {
  const auto slots = call.bind({"d", "attribute"});
  const MarkedText separator = slots[0] ? to_marked(*slots[0]) : MarkedText();
  call.budget.spend_bytes(separator.size());
  MarkedText text;
  bool first = true;
  for (const Value& item : follow(call.value.iterate(call.budget), slots[1], call.budget)) {
    if (!std::exchange(first, false)) append(text, separator);
    append(text, to_marked(item));
  }
  return Value::string(std::move(text));
}

Value map(const FilterCall& call) {
  if (!call.value.is_true()) return generator({});
  Values items = call.value.iterate(call.budget);
  if (call.arguments.positional.empty()) {
    const auto slots = call.bind({"attribute", "default"}, 1);
    return generator(follow(std::move(items), slots[0], call.budget, slots[1]));
  }
  // Only here can a filter call another, and map('map', 'map', ...) recurses once for each.
  if (call.arguments.positional.size() > kMaxNesting) {
    fail("'map' is over the limit of {} arguments", kMaxNesting);
  }
  const Arguments rest = arguments_after(call, 1);
  const std::string& filter = call.arguments.positional[0].as_string();
  for (Value& item : items) {
    call.budget.spend_steps(rest.positional.size() + rest.named.size());
    item = apply_filter(filter, item, rest, call.budget);
  }
  return generator(std::move(items));
}

// select, reject, selectattr and rejectattr.
Value choose(const FilterCall& call) {
  if (!call.value.is_true()) return generator({});
  const Values& positional = call.arguments.positional;
  const std::size_t test_at = call.name.ends_with("attr") ? 1 : 0;
  const bool has_test = positional.size() > test_at;
  const Arguments rest = arguments_after(call, test_at + has_test);
  const Values items = call.value.iterate(call.budget);
  const Values tested = test_at > 0 ? follow(items, positional[0], call.budget) : items;
  Values kept;
  for (std::size_t at = 0; at < items.size(); ++at) {
    const bool passes =
        has_test ? apply_test(positional[test_at].as_string(), tested[at], rest, call.budget)
                 : tested[at].is_true();
    if (passes == call.name.starts_with("select")) kept.push_back(items[at]);
  }
  return generator(std::move(kept));
}

Value sort(const FilterCall& call) {
  const auto slots = call.bind({"reverse", "case_sensitive", "attribute"});
  const Values items = call.value.iterate(call.budget);
  // Each key is a list, with one entry for each of the comma-separated attributes.
  Values paths{slots[2].value_or(Value::none())};
  if (paths[0].is_string()) {
    paths = call_method(*slots[2], "split", {{Value::literal(",")}}, call.budget).items();
  }
  Values keys(items.size(), Value::sequence({}));
  for (const Value& path : paths) {
    const Values column = keys_of(items, slots[1], path, call.budget);
    for (std::size_t at = 0; at < keys.size(); ++at) {
      keys[at] = calculate("+", keys[at], Value::sequence({column[at]}), call.budget);
    }
  }
  return sorted_by(items, keys, slots[0], call.budget);
}

Value dictsort(const FilterCall& call) {
  const auto slots = call.bind({"case_sensitive", "by", "reverse"});
  const std::string by = slots[1] ? slots[1]->as_string() : "key";
  if (by != "key" && by != "value") fail("'dictsort' sorts by 'key' or 'value'");
  const Values items = dict_items(call.value, call.budget);
  const Values keys = keys_of(items, slots[0], Value::integer(by == "value"), call.budget);
  return sorted_by(items, keys, slots[2], call.budget);
}

Value unique(const FilterCall& call) {
  const auto slots = call.bind({"case_sensitive", "attribute"});
  const Values items = call.value.iterate(call.budget);
  const Values keys = keys_of(items, slots[0], slots[1], call.budget);
  Values kept;
  for (std::size_t at = 0; at < items.size(); ++at) {
    if (keys[at].is(Kind::kList) || keys[at].is(Kind::kDict)) keys[at].refuse("a key");
    const auto same = [&](const Value& key) { return equal(key, keys[at], call.budget); };
    if (std::none_of(keys.begin(), keys.begin() + at, same)) kept.push_back(items[at]);
  }
  return generator(std::move(kept));
}

Value extreme(const FilterCall& call) {
  const auto slots = call.bind({"case_sensitive", "attribute"});
  const Values items = call.value.iterate(call.budget);
  if (items.empty()) return Value::undefined(call.name);
  const Values keys = keys_of(items, slots[0], slots[1], call.budget);
  return items[sorted_order(keys, call.name == "max", call.budget).front()];
}

Value sum(const FilterCall& call) {
  const auto slots = call.bind({"attribute", "start"});
  Value total = slots[1].value_or(Value::integer(0));
  for (const Value& item : follow(call.value.iterate(call.budget), slots[0], call.budget)) {
    total = calculate("+", total, item, call.budget);
  }
  return total;
}

constexpr Filter kFilters[] = {
    {"count", length},      {"dictsort", dictsort}, {"first", first},   {"items", pairs},
    {"join", join},         {"last", last},         {"length", length}, {"list", list},
    {"map", map},           {"max", extreme},       {"min", extreme},   {"reject", choose},
    {"rejectattr", choose}, {"reverse", reverse},   {"select", choose}, {"selectattr", choose},
    {"sort", sort},         {"sum", sum},           {"unique", unique},
};

}  // namespace

std::span<const Filter> collection_filters() { return kFilters; }

}  // namespace pd::jinja

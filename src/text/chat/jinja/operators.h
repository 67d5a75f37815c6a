#pragma once

#include <string_view>
#include <vector>

#include "text/chat/jinja/value.h"

// Python's operators. Each throws Error where Python would raise.
namespace pd::jinja {

bool equal(const Value& left, const Value& right, Budget& budget);

// `op` is one of == != < <= > >= "in" and "not in".
bool compare(std::string_view op, const Value& left, const Value& right, Budget& budget);

// `op` is one of + - * / // % and **.
Value calculate(std::string_view op, const Value& left, const Value& right, Budget& budget);

// A number, rounded towards zero.
std::int64_t truncate(const Value& number);

// The indices that put `keys` in order; equal keys keep theirs.
std::vector<std::size_t> sorted_order(const Values& keys, bool reverse, Budget& budget);

// The value under `key`, or null.
const Value* find_entry(const Value& dict, const Value& key, Budget& budget);

// Of repeated keys, the first gives the place and the last gives the value.
Value make_dict(const Values& keys, const Values& values, Budget& budget);

// A dict's (key, value) tuples.
Values dict_items(const Value& dict, Budget& budget);

// `value.name` and `value[key]`. Each falls back on the other, and then gives undefined.
Value get_attribute(const Value& value, const Value& name, Budget& budget);
Value get_item(const Value& value, const Value& key, Budget& budget);

// `value[start:stop:step]`, with None for what is left out.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step,
                Budget& budget);

}  // namespace pd::jinja

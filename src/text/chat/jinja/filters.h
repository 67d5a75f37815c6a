#pragma once

#include <span>
#include <string_view>

#include "text/chat/jinja/value.h"

// `value | name(arguments)`.
namespace pd::jinja {

// Throws Error, naming it, unless there is such a filter.
void require_filter(std::string_view name);

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments,
                   Budget& budget);

struct FilterCall {
  std::string_view name;
  const Value& value;
  const Arguments& arguments;
  Budget& budget;

  auto bind(std::initializer_list<std::string_view> names, std::size_t required = 0) const {
    return arguments.bind(name, names, required);
  }
};

struct Filter {
  std::string_view name;
  Value (*function)(const FilterCall&);
};

// The filters that go through their input's items.
std::span<const Filter> collection_filters();

}  // namespace pd::jinja

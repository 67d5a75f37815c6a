#include "text/reply/json_types.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace pd {

unsigned types_named(std::string_view name) {
  constexpr std::pair<std::string_view, unsigned> kTypes[] = {
      {"null", kNull},       {"boolean", kBoolean},
      {"integer", kInteger}, {"number", kInteger | kFraction},
      {"string", kString},   {"array", kArray},
      {"object", kObject}};
  for (const auto& [known, types] : kTypes) {
    if (known == name) return types;
  }
  return 0;
}

JsonType type_of(const OrderedJson& value) {
  if (value.is_number())
    return std::floor(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  return static_cast<JsonType>(types_named(value.type_name()));
}

}  // namespace pd

#pragma once

#include <string_view>

#include "base/json.h"

namespace pd {

// Sets of these are masks. The type "number" is kInteger | kFraction.
enum JsonType : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127,
};

// The types that a schema means by this name, or none.
unsigned types_named(std::string_view name);
JsonType type_of(const OrderedJson& value);

}  // namespace pd

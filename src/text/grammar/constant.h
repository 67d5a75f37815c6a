#pragma once

#include <map>
#include <string>

#include "base/json.h"
#include "text/grammar/rules.h"
#include "text/reply/json_types.h"

// The JSON values that a schema spells out, in the forms that they are compared in.
namespace pd::grammar {

// A value of `enum` or `const`.
struct Constant {
  JsonType type;
  std::string text;  // as JSON
};
using Constants = std::map<std::string, Constant>;  // by their spelling

inline constexpr double kExactDoubles = 0x1p53;  // below this, every integer is one

Constant to_constant(const OrderedJson& json);
std::string spelling(const OrderedJson& json);       // the same for equal values
Fixed to_fixed(const OrderedJson& number, bool up);  // rounded up or down
bool is_whole(const OrderedJson& json);

std::string json_string(const std::string& text);

}  // namespace pd::grammar

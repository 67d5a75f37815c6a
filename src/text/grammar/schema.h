#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/grammar/constant.h"
#include "text/grammar/regex.h"
#include "text/grammar/rules.h"

namespace pd::grammar {

struct Schema;
using Parts = std::vector<const Schema*>;  // that all apply to one value

// The keywords that can be merged without looking at other schemas.
struct Bounds {
  unsigned types = kAnyType;
  Fixed low = -kLargest, high = kLargest;
  int min_length = 0, max_length = kUnbounded;
  int min_items = 0, max_items = kUnbounded;
  int min_properties = 0, max_properties = kUnbounded;
  bool unique_items = false;
};

// The strings that match a `pattern`, in both readings.
struct Matches {
  Language narrow, wide;
};

// One schema object, checked.
struct Schema {
  std::string place;        // for messages
  bool constrains = false;  // by more than pointing to other schemas
  bool nullable = false;
  Parts all_of;  // with $ref
  std::vector<const Schema*> any_of, one_of;
  bool one_of_overlaps = false;  // as far as we can tell
  const Schema *negated = nullptr, *condition = nullptr, *then = nullptr, *otherwise = nullptr;

  Bounds bounds;
  std::optional<Constants> constants;
  const Language* format = nullptr;
  const Matches* pattern = nullptr;
  Fixed multiple_of = 0;

  unsigned described = 0;  // kArray and kObject, if it has keywords for them
  std::vector<const Schema*> prefix_items;
  const Schema* items = nullptr;
  const Schema* contains = nullptr;
  int min_contains = 1, max_contains = kUnbounded;

  std::optional<std::vector<std::string>> names;  // of `properties`, in order
  std::map<std::string, const Schema*> properties;
  std::vector<std::string> required;
  std::vector<std::pair<const Matches*, const Schema*>> pattern_properties;
  std::multimap<std::string, const Schema*> dependents;  // apply to an object that has the property
  const Schema* additional = nullptr;
  const Schema* property_names = nullptr;
};

struct Tool {
  std::string name;
  const Schema* parameters;
};

// Reads schemas and owns them. Its methods throw UsageError.
class Schemas {
 public:
  const Schema* read(const OrderedJson& document, const std::string& place);
  std::vector<Tool> read_tools(const OrderedJson& tools);

  // A value satisfies `parts` if it satisfies the own keywords of all in one of the results.
  std::vector<Parts> alternatives(const Parts& parts);

  const Schema* of_type(JsonType type);

  // Counts work against a limit, since combining schemas can take exponential time.
  void spend(std::size_t steps);

 private:
  class Reader;

  const std::vector<Parts>& expand(const Schema& schema, int depth);
  std::vector<Parts> product(const std::vector<Parts>& left, const std::vector<Parts>& right,
                             const Schema& where);
  bool branches_overlap(const Schema& schema);
  bool impossible(const Parts& parts, bool look_inside);

  std::deque<Schema> schemas_;
  std::map<const Schema*, std::vector<Parts>> expanded_;
  std::map<std::string, Matches> patterns_;
  std::map<JsonType, const Schema*> typed_;
  std::size_t values_ = 0, steps_ = 0;
};

// These look only at the parts' own keywords.
Bounds bounds_of(const Parts& parts);
Parts property_of(const Parts& parts, const std::string& name);
// The constants that all allow, or nullopt if none lists any.
std::optional<std::vector<const Constant*>> constants_of(const Parts& parts);

// For a message: short, and on one line.
std::string shown(std::string_view name);

[[noreturn]] void refuse(const Schema& schema, std::string_view keyword, std::string_view cause);

}  // namespace pd::grammar

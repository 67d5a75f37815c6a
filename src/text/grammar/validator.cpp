#include "text/grammar/validator.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"

namespace pd::grammar {
namespace {

class Validator {
 public:
  explicit Validator(std::size_t& steps) : steps_(steps) {}

  bool fits(const Schema& schema, const OrderedJson& value) {
    constexpr int kMaxDepth = 512;
    constexpr std::size_t kMaxChecks = 20'000'000;
    steps_ += 1 + value.size() + schema.required.size() + schema.dependents.size();
    if (++depth_ > kMaxDepth || steps_ > kMaxChecks) {
      fail<UsageError>("the schema at {} loops, or takes more steps to check than the limit allows",
                       schema.place);
    }
    const bool result =
        (schema.nullable && value.is_null()) ||
        (fits_scalar(schema, value) && (!value.is_array() || fits_array(schema, value)) &&
         (!value.is_object() || fits_object(schema, value)) && fits_combined(schema, value));
    --depth_;
    return result;
  }

  // What validators would disagree on does not pass.
  std::optional<std::string> breach_of(const Schema& schema, const OrderedJson& value) {
    if (!fits(schema, value)) return fmt::format("'{}' at {}", keyword_, breached_->place);
    if (in_doubt_) return fmt::format("'pattern' at {}", in_doubt_->place);
    return std::nullopt;
  }

 private:
  bool holds(bool condition, const Schema& schema, std::string_view keyword) {
    if (condition) return true;
    breached_ = &schema;
    keyword_ = keyword;
    return false;
  }

  bool matches(const Matches& pattern, const std::string& text, const Schema& schema) {
    const bool surely = pattern.narrow.has(text);
    if (surely != pattern.wide.has(text)) in_doubt_ = &schema;
    return surely;
  }

  bool within(std::size_t count, int least, int most, const Schema& schema, std::string_view lower,
              std::string_view upper) {
    return holds(std::cmp_greater_equal(count, least), schema, lower) &&
           holds(std::cmp_less_equal(count, most), schema, upper);
  }

  bool fits_scalar(const Schema& schema, const OrderedJson& value) {
    const Bounds& bounds = schema.bounds;
    if (!holds((bounds.types & type_of(value)) != 0, schema, "type") ||
        !holds(!schema.constants || schema.constants->contains(spelling(value)), schema, "enum")) {
      return false;
    }
    if (value.is_number()) {
      if (schema.multiple_of != 0 && value.is_number_float() &&
          std::abs(value.get<double>()) >= kExactDoubles) {
        fail<UsageError>("a number is too large for the schema's 'multipleOf' at {} to be checked",
                         schema.place);
      }
      const Fixed floor = to_fixed(value, false), ceiling = to_fixed(value, true);
      return holds(bounds.low == -kLargest || floor >= bounds.low, schema, "minimum") &&
             holds(bounds.high == kLargest || ceiling <= bounds.high, schema, "maximum") &&
             holds(schema.multiple_of == 0 || (floor == ceiling && floor % schema.multiple_of == 0),
                   schema, "multipleOf");
    }
    if (!value.is_string()) return true;
    const auto& text = value.get_ref<const std::string&>();
    steps_ += text.size() / 16;
    return within(code_points(text).size(), bounds.min_length, bounds.max_length, schema,
                  "minLength", "maxLength") &&
           holds(!schema.pattern || matches(*schema.pattern, text, schema), schema, "pattern");
  }

  bool fits_array(const Schema& schema, const OrderedJson& array) {
    std::set<std::string> seen;
    std::size_t contained = 0;
    for (std::size_t i = 0; i < array.size(); ++i) {
      const Schema* item = i < schema.prefix_items.size() ? schema.prefix_items[i] : schema.items;
      if (item && !fits(*item, array[i])) return false;
      if (!holds(!schema.bounds.unique_items || seen.insert(spelling(array[i])).second, schema,
                 "uniqueItems"))
        return false;
      contained += schema.contains && fits(*schema.contains, array[i]);
    }
    return within(array.size(), schema.bounds.min_items, schema.bounds.max_items, schema,
                  "minItems", "maxItems") &&
           (!schema.contains || within(contained, schema.min_contains, schema.max_contains, schema,
                                       "contains", "maxContains"));
  }

  bool fits_object(const Schema& schema, const OrderedJson& object) {
    for (const auto& member : object.items()) {
      if (schema.property_names && !fits(*schema.property_names, member.key())) return false;
      for (const auto& [pattern, part] : schema.pattern_properties)
        matches(*pattern, member.key(), schema);
      for (const Schema* part : property_of({&schema}, member.key())) {
        if (!fits(*part, member.value())) return false;
      }
    }
    for (const auto& [name, dependent] : schema.dependents) {
      if (object.contains(name) && !fits(*dependent, object)) return false;
    }
    const auto is_there = [&](const std::string& name) { return object.contains(name); };
    return holds(std::ranges::all_of(schema.required, is_there), schema, "required") &&
           within(object.size(), schema.bounds.min_properties, schema.bounds.max_properties, schema,
                  "minProperties", "maxProperties");
  }

  bool fits_combined(const Schema& schema, const OrderedJson& value) {
    const auto fit = [&](const Schema* part) { return fits(*part, value); };
    const Schema* consequence = !schema.condition       ? nullptr
                                : fit(schema.condition) ? schema.then
                                                        : schema.otherwise;
    return std::ranges::all_of(schema.all_of, fit) && (!consequence || fit(consequence)) &&
           holds(schema.any_of.empty() || std::ranges::any_of(schema.any_of, fit), schema,
                 "anyOf") &&
           holds(schema.one_of.empty() || std::ranges::count_if(schema.one_of, fit) == 1, schema,
                 "oneOf") &&
           holds(!schema.negated || !fit(schema.negated), schema, "not");
  }

  std::size_t& steps_;
  int depth_ = 0;
  const Schema* breached_ = nullptr;
  std::string_view keyword_;
  const Schema* in_doubt_ = nullptr;
};

}  // namespace

std::optional<std::string> find_breach(const Schema& schema, const OrderedJson& value,
                                       std::size_t& steps) {
  return Validator(steps).breach_of(schema, value);
}

}  // namespace pd::grammar

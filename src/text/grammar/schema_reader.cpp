// The half of Schemas that checks a JSON Schema document, keyword by keyword.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/references.h"
#include "text/grammar/schema.h"

namespace pd::grammar {
namespace {

constexpr std::size_t kMaxValues = 100'000;

// Any other keyword that is not read below constrains nothing, by the standard.
constexpr std::string_view kRefused[] = {
    "$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties",
    "disallow",    "divisibleBy",   "extends"};

std::size_t count_values(const OrderedJson& json, int depth) {
  if (depth > kMaxJsonDepth) {
    fail<UsageError>("the schema nests deeper than the limit of {} levels", kMaxJsonDepth);
  }
  std::size_t count = 1;
  if (!json.is_structured()) return count;
  for (const OrderedJson& item : json) count += count_values(item, depth + 1);
  return count;
}

}  // namespace

// Reads one document.
class Schemas::Reader {
 public:
  Reader(Schemas& owner, const OrderedJson& root, std::string place)
      : owner_(owner), root_(root), place_(std::move(place)) {}

  const Schema* read() {
    const Schema* root = meet(root_, place_);
    // A queue, since references may chain further than the stack would go.
    for (; !waiting_.empty(); waiting_.pop_front()) {
      fill(*waiting_.front().first, *waiting_.front().second);
    }
    for (Schema* schema : with_one_of_) {
      schema->one_of_overlaps = owner_.branches_overlap(*schema);
      schema->constrains |= schema->one_of_overlaps;
    }
    if (!with_one_of_.empty()) owner_.expanded_.clear();
    return root;
  }

 private:
  const Schema* meet(const OrderedJson& json, const std::string& place) {
    Schema*& schema = met_[&json];
    if (schema == nullptr) {
      owner_.spend(place.size() / 8);
      schema = &owner_.schemas_.emplace_back(Schema{place});
      waiting_.emplace_back(schema, &json);
    }
    return schema;
  }

  void fill(Schema& schema, const OrderedJson& json) {
    if (json.is_boolean()) {
      schema.constrains = !json.get<bool>();
      if (schema.constrains) schema.bounds.types = 0;
      return;
    }
    if (!json.is_object()) {
      fail<UsageError>("the schema at {} must be an object or a boolean", schema.place);
    }
    for (const auto& item : json.items()) {
      const std::string& key = item.key();
      if (std::ranges::count(kRefused, key) > 0 && item.value() != true)
        refuse(schema, key, "cannot be enforced; remove it");
      const Keyword keyword = {schema, key, item.value(), json};
      if (read_combining(keyword)) continue;
      schema.constrains |= read_condition(keyword) || read_bound(keyword) || read_scalar(keyword) ||
                           read_array(keyword) || read_object(keyword);
    }
    const Bounds& bounds = schema.bounds;
    const std::string_view cause = "is above the maximum, so it allows nothing";
    if (bounds.low > bounds.high) refuse(schema, "minimum", cause);
    if (bounds.min_length > bounds.max_length) refuse(schema, "minLength", cause);
    if (bounds.min_items > bounds.max_items) refuse(schema, "minItems", cause);
  }

  struct Keyword {
    Schema& schema;
    std::string_view key;
    const OrderedJson& value;
    const OrderedJson& siblings;

    void expect(bool holds, std::string_view what) const {
      if (!holds) refuse(schema, key, fmt::format("must be {}", what));
    }
    const std::string& text(const OrderedJson& json, std::string_view what) const {
      expect(json.is_string(), what);
      return json.get_ref<const std::string&>();
    }
    int count() const {
      expect(is_whole(value) && value.get<double>() >= 0, "a whole number, 0 or more");
      return static_cast<int>(std::min<double>(value.get<double>(), kUnbounded));
    }
    std::string place() const { return fmt::format("{}/{}", schema.place, key); }
  };

  std::vector<const Schema*> meet_each(const Keyword& keyword) {
    keyword.expect(keyword.value.is_array() && !keyword.value.empty(), "an array of schemas");
    std::vector<const Schema*> schemas;
    for (const OrderedJson& json : keyword.value) {
      schemas.push_back(meet(json, fmt::format("{}/{}", keyword.place(), schemas.size())));
    }
    return schemas;
  }

  const Schema* follow(const Keyword& keyword) {
    const std::string& target = keyword.text(keyword.value, "a string");
    const auto [known, fresh] =
        targets_.try_emplace({references_.scope_of(keyword.siblings), target});
    if (!fresh) return known->second;
    owner_.spend(owner_.values_ / 64);  // keys are searched one by one
    const OrderedJson* found = references_.find(*known->first.first, target);
    keyword.expect(found || target.starts_with('#'),
                   "a pointer into this schema, such as #/$defs/Name");
    if (!found)
      refuse(keyword.schema, keyword.key,
             fmt::format("names {}, which is not there", shown(target)));
    return known->second = meet(
               *found, place_ + shown(std::string_view(target).substr(target.starts_with('#'))));
  }

  const Matches* read_pattern(const Keyword& keyword, const std::string& pattern) {
    if (const auto found = owner_.patterns_.find(pattern); found != owner_.patterns_.end())
      return &found->second;
    Matches matches;
    try {
      matches = {matching(pattern), matching(pattern, Reading::kWide)};
    } catch (const UsageError& error) {
      refuse(keyword.schema, keyword.key, fmt::format("cannot be enforced: {}", error.what()));
    }
    owner_.spend(2000 + matches.narrow.size() + matches.wide.size() / 8);
    return &owner_.patterns_.emplace(pattern, std::move(matches)).first->second;
  }

  // Each of these is false for a keyword that is not its own.
  bool read_combining(const Keyword& keyword) {
    const auto& [schema, key, value, siblings] = keyword;
    if (key == "$ref") {
      schema.all_of.push_back(follow(keyword));
    } else if (key == "allOf") {
      for (const Schema* part : meet_each(keyword)) schema.all_of.push_back(part);
    } else if (key == "anyOf") {
      schema.any_of = meet_each(keyword);
    } else if (key == "oneOf") {
      schema.one_of = meet_each(keyword);
      with_one_of_.push_back(&schema);
    } else if (key == "nullable") {
      keyword.expect(value.is_boolean(), "true or false");
      schema.nullable = value.get<bool>();
    } else {
      return false;
    }
    return true;
  }

  bool read_condition(const Keyword& keyword) {
    const auto& [schema, key, value, siblings] = keyword;
    const Schema** part = key == "not"    ? &schema.negated
                          : key == "if"   ? &schema.condition
                          : key == "then" ? &schema.then
                          : key == "else" ? &schema.otherwise
                                          : nullptr;
    if (part) *part = meet(value, keyword.place());
    return part != nullptr;
  }

  static bool read_bound(const Keyword& keyword) {
    const auto& [schema, key, value, siblings] = keyword;
    const bool lower = key == "minimum" || key == "exclusiveMinimum";
    if (!lower && key != "maximum" && key != "exclusiveMaximum") return false;
    // In draft 4, the exclusive keywords are flags for the other two.
    if (key.starts_with("exclusive") && value.is_boolean()) return true;
    const auto flag = siblings.find(lower ? "exclusiveMinimum" : "exclusiveMaximum");
    keyword.expect(value.is_number(), "a number");
    Fixed bound = to_fixed(value, lower);
    if (const double near = value.get<double>();
        key.starts_with("exclusive") || (flag != siblings.end() && *flag == true)) {
      // By a whole double, so that no digits can round to the bound when they are read.
      const double next = std::nextafter(near, lower ? HUGE_VAL : -HUGE_VAL);
      bound =
          std::abs(near) < kExactDoubles ? to_fixed(next, lower) : bound + (lower ? kOne : -kOne);
    }
    keyword.expect(lower ? bound <= kLargest : bound >= -kLargest, "within the limit of 20 digits");
    Bounds& bounds = schema.bounds;
    (lower ? bounds.low : bounds.high) =
        lower ? std::max(bounds.low, bound) : std::min(bounds.high, bound);
    return true;
  }

  static void read_constants(const Keyword& keyword, const OrderedJson& values) {
    keyword.expect(values.is_array() && !values.empty(), "an array with at least one value");
    std::optional<Constants>& before = keyword.schema.constants;
    Constants constants;
    unsigned types = 0;
    for (const OrderedJson& json : values) {
      const std::string key = spelling(json);
      if (!before || before->contains(key)) {
        types |= constants.emplace(key, to_constant(json)).first->second.type;
      }
    }
    before = std::move(constants);
    keyword.schema.bounds.types &= types;
  }

  bool read_scalar(const Keyword& keyword) {
    const auto& [schema, key, value, siblings] = keyword;
    if (key == "type") {
      unsigned types = 0;
      for (const OrderedJson& json : value.is_array() ? value : OrderedJson::array({value})) {
        const std::string_view name = keyword.text(json, "a type's name, or an array of them");
        keyword.expect(types_named(name) != 0,
                       "null, boolean, integer, number, string, array or object");
        types |= types_named(name);
      }
      schema.bounds.types &= types;
    } else if (key == "enum" || key == "const") {
      read_constants(keyword, key == "enum" ? value : OrderedJson::array({value}));
    } else if (key == "minLength" || key == "maxLength") {
      (key == "minLength" ? schema.bounds.min_length : schema.bounds.max_length) = keyword.count();
    } else if (key == "format") {
      schema.format = find_format(keyword.text(value, "a string"));
    } else if (key == "pattern") {
      schema.pattern = read_pattern(keyword, keyword.text(value, "a string"));
    } else if (key == "multipleOf") {
      keyword.expect(value.is_number() && value > 0, "a number above 0");
      schema.multiple_of = to_fixed(value, true);
    } else {
      return false;
    }
    return true;
  }

  bool read_array(const Keyword& keyword) {
    const auto& [schema, key, value, siblings] = keyword;
    // Older drafts write a tuple as items and additionalItems.
    const bool is_tuple = siblings.contains("items") && siblings["items"].is_array();
    if (key == (is_tuple ? "additionalItems" : "items")) {
      schema.items = meet(value, keyword.place());
    } else if (key == "prefixItems" || key == "items") {
      if (value != OrderedJson::array()) schema.prefix_items = meet_each(keyword);
    } else if (key == "contains") {
      schema.contains = meet(value, keyword.place());
    } else if (key == "minContains" || key == "maxContains") {
      (key == "minContains" ? schema.min_contains : schema.max_contains) = keyword.count();
    } else if (key == "minItems" || key == "maxItems") {
      (key == "minItems" ? schema.bounds.min_items : schema.bounds.max_items) = keyword.count();
    } else if (key == "uniqueItems") {
      keyword.expect(value.is_boolean(), "true or false");
      schema.bounds.unique_items = value == true;
    } else {
      return false;
    }
    schema.described |= kArray;
    return true;
  }

  static void read_names(const Keyword& keyword, const OrderedJson& names, Schema& schema) {
    keyword.expect(names.is_array(), "an array of names");
    for (const OrderedJson& name : names)
      schema.required.push_back(keyword.text(name, "an array of names"));
  }

  void read_dependents(const Keyword& keyword) {
    keyword.expect(keyword.value.is_object(), "an object");
    for (const auto& item : keyword.value.items()) {
      const std::string place = keyword.place() + "/" + shown(item.key());
      const Schema* dependent = item.value().is_array() ? nullptr : meet(item.value(), place);
      if (!dependent) {
        Schema& listed = owner_.schemas_.emplace_back(Schema{.place = place, .constrains = true});
        read_names(keyword, item.value(), listed);
        dependent = &listed;
      }
      keyword.schema.dependents.emplace(item.key(), dependent);
    }
  }

  bool read_object(const Keyword& keyword) {
    const auto& [schema, key, value, siblings] = keyword;
    if (key == "properties") {
      keyword.expect(value.is_object(), "an object");
      schema.names.emplace();
      for (const auto& item : value.items()) {
        schema.names->push_back(item.key());
        schema.properties[item.key()] =
            meet(item.value(), keyword.place() + "/" + shown(item.key()));
        // As in draft 3.
        if (item.value().contains("required") && item.value()["required"] == true)
          schema.required.push_back(item.key());
      }
    } else if (key == "required" && !value.is_boolean()) {
      read_names(keyword, value, schema);
    } else if (key == "discriminator" && value.contains("propertyName")) {
      // OpenAPI's: the tag must be there, even with a default.
      schema.required.push_back(
          keyword.text(value["propertyName"], "an object with a propertyName"));
    } else if (key == "patternProperties") {
      keyword.expect(value.is_object(), "an object");
      for (const auto& item : value.items()) {
        schema.pattern_properties.emplace_back(
            read_pattern(keyword, item.key()),
            meet(item.value(), keyword.place() + "/" + shown(item.key())));
      }
    } else if (key == "dependencies" || key == "dependentRequired" || key == "dependentSchemas") {
      read_dependents(keyword);
    } else if (key == "minProperties" || key == "maxProperties") {
      (key == "minProperties" ? schema.bounds.min_properties : schema.bounds.max_properties) =
          keyword.count();
    } else if (key == "additionalProperties") {
      schema.additional = meet(value, keyword.place());
    } else if (key == "propertyNames") {
      schema.property_names = meet(value, keyword.place());
    } else {
      return false;
    }
    schema.described |= kObject;
    return true;
  }

  Schemas& owner_;
  const OrderedJson& root_;
  std::string place_;
  std::map<const OrderedJson*, Schema*> met_;
  std::map<std::pair<const OrderedJson*, std::string>, const Schema*> targets_;  // by scope too
  std::deque<std::pair<Schema*, const OrderedJson*>> waiting_;
  std::vector<Schema*> with_one_of_;
  References references_{root_};
};

const Schema* Schemas::read(const OrderedJson& document, const std::string& place) {
  values_ += count_values(document, 0);
  if (values_ > kMaxValues) {
    fail<UsageError>("the schema holds more than the limit of {} values; make it smaller",
                     kMaxValues);
  }
  return Reader(*this, document, place).read();
}

std::vector<Tool> Schemas::read_tools(const OrderedJson& tools) {
  if (!tools.is_array() || tools.empty()) {
    fail<UsageError>("'tools' must be an array with at least one tool");
  }
  std::vector<Tool> found;
  for (const OrderedJson& tool : tools) {
    const std::string place = fmt::format("tools[{}].function", found.size());
    const OrderedJson& function = tool.contains("function") ? tool["function"] : tool;
    if (!function.contains("name") || !function["name"].is_string()) {
      fail<UsageError>("{} must have a 'name' that is a string", place);
    }
    const OrderedJson none = OrderedJson::parse(R"({"properties": {}})");
    const bool given = function.contains("parameters") && !function["parameters"].is_null();
    found.push_back({function["name"].get<std::string>(),
                     read(given ? function["parameters"] : none, place + ".parameters")});
  }
  return found;
}

}  // namespace pd::grammar

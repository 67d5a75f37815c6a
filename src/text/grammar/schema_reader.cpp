// The half of Schemas that checks a JSON Schema document, keyword by keyword.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/schema.h"

namespace pd::grammar {
namespace {

constexpr std::size_t kMaxValues = 100'000;

constexpr std::string_view kAnnotations[] = {"title",   "description", "default",  "examples",
                                             "example", "deprecated",  "readOnly", "writeOnly",
                                             "$schema", "$comment",    "$defs",    "definitions"};

// RFC 3339 without the year 0 and leap seconds, which Python refuses.
constexpr std::string_view kDateTime =
    "(([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-"
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|"
    "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)"
    "T([01][0-9]|2[0-3])(:[0-5][0-9]){2}(.[0-9]([0-9]?){8})?(Z|[-+]([01][0-9]|2[0-3]):[0-5][0-9])";

constexpr std::pair<std::string_view, std::string_view> kFormats[] = {
    {"date-time", kDateTime},
    {"date", kDateTime.substr(0, kDateTime.find('T'))},
    {"time", kDateTime.substr(kDateTime.find('T') + 1)},
    {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
    {"uuid4", "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"},
    {"ipv4", "(([1-9]?|1[0-9]|2[0-4])[0-9]|25[0-5])(.(([1-9]?|1[0-9]|2[0-4])[0-9]|25[0-5])){3}"}};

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
    for (const Schema* schema : with_one_of_) owner_.check_one_of(*schema);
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
      if (std::ranges::count(kAnnotations, key) > 0 || key.starts_with("x-")) continue;
      if (key == "$id" && &json == &root_) continue;
      const Keyword keyword = {schema, key, item.value()};
      if (read_combining(keyword)) continue;
      schema.constrains = true;
      if (read_bound(keyword) || read_scalar(keyword) || read_array(keyword) ||
          read_object(keyword))
        continue;
      refuse(schema, key, "cannot be enforced; remove it");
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
    keyword.expect(target == "#" || target.starts_with("#/"),
                   "a pointer into this schema, such as #/$defs/Name");
    const Schema*& known = targets_[target];
    if (known != nullptr) return known;
    owner_.spend(owner_.values_ / 16);  // keys are searched one by one
    std::string pointer;
    for (std::size_t at = 1; at < target.size(); ++at) {
      const bool escape = target[at] == '%' &&
                          target.find_first_not_of("0123456789abcdefABCDEF", at + 1) > at + 2 &&
                          at + 2 < target.size();
      pointer +=
          escape ? static_cast<char>(std::stoi(target.substr(at + 1, 2), nullptr, 16)) : target[at];
      if (escape) at += 2;
    }
    try {
      return known = meet(root_.at(OrderedJson::json_pointer(pointer)), place_ + shown(pointer));
    } catch (const OrderedJson::exception&) {
      refuse(keyword.schema, keyword.key,
             fmt::format("names {}, which is not there", shown(target)));
    }
  }

  // Each of these is false for a keyword that is not its own.
  bool read_combining(const Keyword& keyword) {
    const auto& [schema, key, value] = keyword;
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

  static bool read_bound(const Keyword& keyword) {
    const auto& [schema, key, value] = keyword;
    const bool lower = key == "minimum" || key == "exclusiveMinimum";
    if (!lower && key != "maximum" && key != "exclusiveMaximum") return false;
    keyword.expect(value.is_number(), "a number");
    Fixed bound = to_fixed(value, lower);
    if (const double near = value.get<double>(); key.starts_with("exclusive")) {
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

  static bool read_scalar(const Keyword& keyword) {
    const auto& [schema, key, value] = keyword;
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
      const std::string_view name = keyword.text(value, "a string");
      const auto* format =
          std::ranges::find(kFormats, name, [](const auto& each) { return each.first; });
      if (format == std::end(kFormats)) {
        refuse(schema, key, fmt::format("is {}, which cannot be enforced; remove it", shown(name)));
      }
      schema.format = format->second;
    } else {
      return false;
    }
    return true;
  }

  bool read_array(const Keyword& keyword) {
    const auto& [schema, key, value] = keyword;
    if (key == "items") {
      keyword.expect(!value.is_array(), "one schema; a tuple takes prefixItems");
      schema.items = meet(value, keyword.place());
    } else if (key == "prefixItems") {
      schema.prefix_items = meet_each(keyword);
    } else if (key == "minItems" || key == "maxItems") {
      (key == "minItems" ? schema.bounds.min_items : schema.bounds.max_items) = keyword.count();
    } else if (key != "uniqueItems" || value != false) {
      return false;
    }
    schema.described |= kArray;
    return true;
  }

  bool read_object(const Keyword& keyword) {
    const auto& [schema, key, value] = keyword;
    if (key == "properties") {
      keyword.expect(value.is_object(), "an object");
      schema.names.emplace();
      for (const auto& item : value.items()) {
        schema.names->push_back(item.key());
        schema.properties[item.key()] =
            meet(item.value(), keyword.place() + "/" + shown(item.key()));
      }
    } else if (key == "required") {
      keyword.expect(value.is_array(), "an array of names");
      for (const OrderedJson& name : value) {
        schema.required.push_back(keyword.text(name, "an array of names"));
      }
    } else if (key == "discriminator") {  // OpenAPI's: the tag must be there, even with a default
      keyword.expect(value.contains("propertyName"), "an object with a propertyName");
      schema.required.push_back(
          keyword.text(value["propertyName"], "an object with a propertyName"));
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
  std::map<std::string, const Schema*> targets_;
  std::deque<std::pair<Schema*, const OrderedJson*>> waiting_;
  std::vector<const Schema*> with_one_of_;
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

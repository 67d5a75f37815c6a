#include "text/grammar/schema.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"

namespace pd::grammar {
namespace {

constexpr std::size_t kMaxAlternatives = 1000;
constexpr std::size_t kMaxSteps = 5'000'000;
constexpr int kMaxIndirections = 64;

// The types that the parts' own keywords leave.
unsigned types_of(const Parts& parts) {
  unsigned types = kAnyType;
  for (const Schema* part : parts) types &= part->bounds.types;
  return types;
}

}  // namespace

const Schema* Schemas::of_type(JsonType type) {
  const Schema*& schema = typed_[type];
  if (schema == nullptr) {
    schema = &schemas_.emplace_back(Schema{.place = "#", .constrains = true, .bounds = {type}});
  }
  return schema;
}

void Schemas::spend(std::size_t steps) {
  steps_ += steps;
  if (steps_ > kMaxSteps) {
    fail<UsageError>(
        "the schema's parts combine in more ways than the limit allows; simplify its anyOf, oneOf "
        "and allOf");
  }
}

std::vector<Parts> Schemas::alternatives(const Parts& parts) {
  std::vector<Parts> result(1);
  for (const Schema* part : parts) result = product(result, expand(*part, 0), *part);
  return result;
}

// Takes oneOf for anyOf.
const std::vector<Parts>& Schemas::expand(const Schema& schema, int depth) {
  if (const auto found = expanded_.find(&schema); found != expanded_.end()) return found->second;
  if (depth > kMaxIndirections) {
    refuse(
        schema, "$ref",
        fmt::format("is part of a loop, or of a chain beyond the limit of {}", kMaxIndirections));
  }
  std::vector<Parts> result = {schema.constrains ? Parts{&schema} : Parts{}};
  for (const Schema* part : schema.all_of) {
    result = product(result, expand(*part, depth + 1), schema);
  }
  for (const auto* branches : {&schema.any_of, &schema.one_of}) {
    std::vector<Parts> options;
    for (const Schema* branch : *branches) {
      for (const Parts& option : expand(*branch, depth + 1)) {
        spend(1 + option.size());
        options.push_back(option);
      }
    }
    if (!branches->empty()) result = product(result, options, schema);
  }
  if (schema.nullable) result.push_back({of_type(kNull)});
  return expanded_[&schema] = std::move(result);
}

std::vector<Parts> Schemas::product(const std::vector<Parts>& left, const std::vector<Parts>& right,
                                    const Schema& where) {
  std::vector<Parts> result;
  for (const Parts& first : left) {
    for (const Parts& second : right) {
      spend((1 + first.size()) * (1 + second.size()));
      Parts both = first;
      for (const Schema* part : second) {
        if (std::ranges::count(first, part) == 0) both.push_back(part);
      }
      if (types_of(both) != 0) result.push_back(std::move(both));
    }
    if (result.size() > kMaxAlternatives) {
      refuse(where, where.one_of.empty() ? "anyOf" : "oneOf",
             fmt::format("has more than the limit of {} alternatives", kMaxAlternatives));
    }
  }
  return result;
}

bool Schemas::branches_overlap(const Schema& schema) {
  expand(schema, 0);
  std::vector<Parts> earlier;
  for (const Schema* branch : schema.one_of) {
    const std::vector<Parts> options = product({{&schema}}, expand(*branch, 0), schema);
    for (const Parts& option : options) {
      for (Parts both : earlier) {
        both.insert(both.end(), option.begin(), option.end());
        if (!impossible(both, true)) return true;
      }
    }
    earlier.insert(earlier.end(), options.begin(), options.end());
  }
  return false;
}

// True only if no value can satisfy them all.
bool Schemas::impossible(const Parts& parts, bool look_inside) {
  for (const Schema* part : parts) spend(1 + (part->constants ? part->constants->size() : 0));
  const unsigned types = types_of(parts);
  if (types == 0) return true;
  if (const auto constants = constants_of(parts); constants && constants->empty()) return true;
  if (!look_inside || types != kObject) return false;
  for (const Schema* part : parts) {
    for (const std::string& name : part->required) {
      const std::vector<Parts> values = alternatives(property_of(parts, name));
      spend(parts.size());
      if (std::ranges::all_of(values,
                              [&](const Parts& value) { return impossible(value, false); })) {
        return true;
      }
    }
  }
  return false;
}

Bounds bounds_of(const Parts& parts) {
  Bounds all = {types_of(parts)};
  unsigned described = 0;
  for (const Schema* part : parts) {
    const Bounds& own = part->bounds;
    all.low = std::max(all.low, own.low);
    all.high = std::min(all.high, own.high);
    all.min_length = std::max(all.min_length, own.min_length);
    all.max_length = std::min(all.max_length, own.max_length);
    all.min_items = std::max(all.min_items, own.min_items);
    all.max_items = std::min(all.max_items, own.max_items);
    all.min_properties = std::max(all.min_properties, own.min_properties);
    all.max_properties = std::min(all.max_properties, own.max_properties);
    all.unique_items |= own.unique_items;
    described |= part->described;
  }
  // Who lists properties and forgets the type means an object.
  if (all.types == kAnyType && described != 0) all.types = described;
  return all;
}

Parts property_of(const Parts& parts, const std::string& name) {
  Parts result;
  for (const Schema* part : parts) {
    const auto found = part->properties.find(name);
    bool is_listed = found != part->properties.end();
    if (is_listed) result.push_back(found->second);
    for (const auto& [pattern, schema] : part->pattern_properties) {
      if (pattern->wide.has(name)) result.push_back(schema);
      is_listed |= pattern->narrow.has(name);
    }
    if (!is_listed && part->additional != nullptr) result.push_back(part->additional);
  }
  return result;
}

std::optional<std::vector<const Constant*>> constants_of(const Parts& parts) {
  const auto first =
      std::ranges::find_if(parts, [](const Schema* part) { return part->constants.has_value(); });
  if (first == parts.end()) return std::nullopt;
  std::vector<const Constant*> result;
  for (const auto& entry : *(*first)->constants) {
    const auto allows = [&](const Schema* part) {
      return !part->constants || part->constants->contains(entry.first);
    };
    if ((entry.second.type & types_of(parts)) != 0 && std::ranges::all_of(parts, allows)) {
      result.push_back(&entry.second);
    }
  }
  return result;
}

std::string shown(std::string_view name) {
  const std::string text =
      json_string(std::string(name.substr(0, valid_utf8_prefix(name.substr(0, 64)))));
  return text.substr(1, text.size() - 2);
}

void refuse(const Schema& schema, std::string_view keyword, std::string_view cause) {
  fail<UsageError>("the schema's '{}' at {} {}", shown(keyword), schema.place, cause);
}

}  // namespace pd::grammar

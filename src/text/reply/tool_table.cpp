#include "text/reply/tool_table.h"

#include <nlohmann/json.hpp>

#include "text/reply/json_types.h"

namespace pd {
namespace {

// Goes from a schema through its references and its branches.
class SchemaWalk {
 public:
  explicit SchemaWalk(const OrderedJson& root) : root_(root) {}

  unsigned types_of(const OrderedJson& schema, int depth = 0) {
    if (!enter(schema, depth)) return kAnyType;
    unsigned types = kAnyType;
    const auto keep_any_of = [&](const char* key, bool is_list, const auto& types_of_one) {
      const auto found = schema.find(key);
      if (found == schema.end()) return;
      unsigned any = 0;
      if (!is_list || !found->is_array()) any = types_of_one(*found);
      for (std::size_t i = 0; is_list && found->is_array() && i < found->size(); ++i)
        any |= types_of_one((*found)[i]);
      types &= any;
    };
    const auto below = [&](const OrderedJson& branch) { return types_of(branch, depth + 1); };
    keep_any_of("type", true, [](const OrderedJson& name) {
      return name.is_string() ? types_named(name.get_ref<const std::string&>()) : 0;
    });
    keep_any_of("enum", true, type_of);
    keep_any_of("const", false, type_of);
    keep_any_of("anyOf", true, below);
    keep_any_of("oneOf", true, below);
    each_in(schema, "allOf", [&](const OrderedJson& part) { types &= below(part); });
    types &= below(target_of(schema));
    return types | (schema.value("nullable", OrderedJson()) == true ? kNull : 0U);
  }

  void list_properties(const OrderedJson& schema, ToolTable::Entry& entry, int depth = 0) {
    if (!enter(schema, depth)) return;
    if (const auto found = schema.find("properties"); found != schema.end() && found->is_object()) {
      for (const auto& item : found->items()) entry.listed[item.key()] |= types_of(item.value());
    }
    if (const auto found = schema.find("additionalProperties");
        found != schema.end() && found->is_object())
      entry.others |= types_of(*found);
    for (const char* key : {"allOf", "anyOf", "oneOf"})
      each_in(schema, key,
              [&](const OrderedJson& part) { list_properties(part, entry, depth + 1); });
    list_properties(target_of(schema), entry, depth + 1);
  }

 private:
  // References may loop, or branch at every step.
  bool enter(const OrderedJson& schema, int depth) {
    constexpr int kMaxDepth = 16;
    constexpr int kMaxReferences = 1000;
    return schema.is_object() && depth < kMaxDepth && references_ < kMaxReferences;
  }

  template <class Visit>
  static void each_in(const OrderedJson& schema, const char* key, const Visit& visit) {
    const auto found = schema.find(key);
    if (found == schema.end() || !found->is_array()) return;
    for (const OrderedJson& part : *found) visit(part);
  }

  // Null if there is none.
  const OrderedJson& target_of(const OrderedJson& schema) {
    static const OrderedJson none;
    if (!schema.contains("$ref")) return none;
    ++references_;
    try {
      const std::string target = schema["$ref"];
      return target.starts_with('#') ? root_.at(OrderedJson::json_pointer(target.substr(1))) : none;
    } catch (const OrderedJson::exception&) {
      return none;
    }
  }

  const OrderedJson& root_;
  int references_ = 0;
};

}  // namespace

unsigned ToolTable::Entry::types_of(std::string_view key) const {
  const auto found = listed.find(key);
  const unsigned types = found != listed.end() ? found->second : others;
  return types != 0 ? types : kAnyType;
}

void ToolTable::add(const std::string& name, const OrderedJson& parameters) {
  Entry& entry = entries_[name];
  entry.name = name;
  SchemaWalk(parameters).list_properties(parameters, entry);
}

const ToolTable::Entry* ToolTable::find(std::string_view name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

bool ToolTable::has_prefix(std::string_view start) const {
  const auto found = entries_.lower_bound(start);
  return found != entries_.end() && found->first.starts_with(start);
}

}  // namespace pd

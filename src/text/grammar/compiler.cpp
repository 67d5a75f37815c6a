#include "text/grammar/compiler.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/utf8.h"
#include "text/grammar/text.h"
#include "text/reply/pattern.h"

namespace pd::grammar {
namespace {

constexpr int kEnd = Rules::kEnd;
constexpr int kNothing = Rules::kNothing;

bool fits(const Constant& constant, const Parts& parts, const Bounds& bounds) {
  for (const Schema* part : parts) {
    if ((part->described & constant.type) != 0 ||
        (constant.type == kString && !part->format.empty())) {
      refuse(*part, "enum",
             "cannot be enforced beside a format, or keywords for arrays or objects; remove those");
    }
  }
  if (constant.type == kString) {
    return constant.length >= bounds.min_length && constant.length <= bounds.max_length;
  }
  if (constant.type != kInteger && constant.type != kFraction) return true;
  const bool bounded = bounds.low > -kLargest || bounds.high < kLargest;
  return !bounded || (constant.floor >= bounds.low && constant.ceiling <= bounds.high);
}

std::string key_in_quotes(const std::string& name, const std::string& quote) {
  if (is_bare_key(name)) return name;
  return quote.empty() ? json_string(name) : quote + name + quote;
}

std::string in_braces(const OrderedJson& value, const std::string& quote) {
  if (value.is_string()) return quote + value.get<std::string>() + quote;
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& item : value.items()) {
    items.push_back((value.is_object() ? key_in_quotes(item.key(), quote) + ':' : "") +
                    in_braces(item.value(), quote));
  }
  return value.is_object() ? fmt::format("{{{}}}", fmt::join(items, ","))
                           : fmt::format("[{}]", fmt::join(items, ","));
}

}  // namespace

int Compiler::document(const Schema& schema, int next) {
  return documents_.emplace_back(value({&schema}, next), &schema).first;
}

int Compiler::arguments(const Schema& schema, int next) {
  const bool is_value =
      syntax_.notation == Notation::kJson || syntax_.notation == Notation::kBraces;
  const int start =
      value({&schema, schemas_.of_type(kObject)}, next, is_value ? Role::kValue : Role::kArguments);
  return documents_.emplace_back(start, &schema).first;
}

Rules Compiler::finish(int start) && {
  while (!waiting_.empty()) {
    const auto [rule, node] = *waiting_.back();
    waiting_.pop_back();
    fill(node, rule.first, rule.second);
  }
  const std::vector<bool> live = build_.prune();
  for (const auto& [node, schema] : documents_) {
    if (live[node]) continue;
    fail<UsageError>(
        "the schema at {} allows nothing: its keywords contradict each other, or it requires "
        "itself",
        schema->place);
  }
  return std::move(build_).finish(start);
}

int Compiler::value(const Parts& parts, int next, Role role) {
  std::vector<int> rules;
  for (const Parts& alternative : schemas_.alternatives(parts)) {
    const auto [rule, fresh] = rules_.try_emplace({alternative, role});
    if (fresh) {
      rule->second = build_.add();
      waiting_.push_back(&*rule);
    }
    rules.push_back(rule->second);
  }
  return build_.call(std::move(rules), next);
}

int Compiler::comma(int next, Role role) {
  return is_tagged(role) ? next : build_.literal(",", build_.gap(next));
}

void Compiler::fill(int rule, const Parts& parts, Role role) {
  for (const Schema* part : parts) {
    const std::size_t listed = part->required.size() + part->properties.size() +
                               part->prefix_items.size() +
                               (part->constants ? part->constants->size() : 0);
    schemas_.spend((1 + listed) * parts.size());
  }
  Bounds bounds = bounds_of(parts);
  if (role == Role::kText) bounds.types &= kString;
  if (role == Role::kNotText) bounds.types &= ~kString;
  if (const auto constants = constants_of(parts)) {
    if (role == Role::kArguments)
      refuse(*parts.front(), "enum",
             "cannot be enforced for all arguments at once with this model");
    for (const Constant* constant : *constants) {
      if ((constant->type & bounds.types) != 0 && fits(*constant, parts, bounds))
        add_constant(rule, *constant, role);
    }
    return;
  }
  if (bounds.types & kNull)
    build_.link(rule, build_.pattern(has_python_words() ? "null|None" : "null", kEnd));
  if (bounds.types & kBoolean)
    build_.link(rule, build_.pattern(has_python_words() ? "[tT]rue|[fF]alse" : "true|false", kEnd));
  if (bounds.types & kInteger) build_.link(rule, number(bounds));
  if (bounds.types & kString) build_.link(rule, string(parts, bounds, role));
  if (bounds.types & kArray) build_.link(rule, array(parts, bounds));
  if (bounds.types & kObject) build_.link(rule, object(parts, role));
}

void Compiler::add_constant(int rule, const Constant& constant, Role role) {
  if (role != Role::kText && syntax_.notation != Notation::kBraces)
    return spell(rule, constant.text);
  const OrderedJson json = OrderedJson::parse(constant.text);
  const auto is_within = [&](const std::string& end) {
    return constant.text.find(end) != std::string::npos;
  };
  if (std::ranges::any_of(string_ends(role), is_within)) return;
  const std::string text = role == Role::kText ? json.get<std::string>() + syntax_.value_close
                                               : in_braces(json, syntax_.quote);
  for (const char byte : text) {
    if (!is_plain(byte)) build_.allow_marker(rule);
    rule = build_.extend(rule, byte);
  }
  build_.link(rule, kEnd);
}

// Adds compact JSON to a rule's trie, with room for a space after each comma and colon.
void Compiler::spell(int node, std::string_view text) {
  bool quoted = false, escaped = false;
  for (const char byte : text) {
    node = build_.extend(node, byte);
    quoted ^= byte == '"' && !escaped;
    escaped = byte == '\\' && !escaped;
    if (quoted || (byte != ',' && byte != ':')) continue;
    const int rest = build_.add();
    build_.link(node, build_.space(rest));
    node = rest;
  }
  build_.link(node, kEnd);
}

int Compiler::number(const Bounds& bounds) {
  const bool whole = (bounds.types & kFraction) == 0;
  const auto [known, fresh] = numbers_.try_emplace({bounds.low, bounds.high, whole});
  if (fresh) known->second = build_.number(bounds.low, bounds.high, whole, kEnd);
  return known->second;
}

std::vector<std::string> Compiler::string_ends(Role role) const {
  if (role != Role::kText) return {syntax_.quote};
  return {std::string(lead_of(syntax_.value_close)), std::string(lead_of(syntax_.close))};
}

int Compiler::string(const Parts& parts, const Bounds& bounds, Role role) {
  std::string_view format;
  for (const Schema* part : parts) {
    if (part->format.empty()) continue;
    if (bounds.min_length > 1 || bounds.max_length < kUnbounded ||
        (!format.empty() && format != part->format)) {
      refuse(*part, "format", "cannot be enforced beside a length or another format; keep one");
    }
    format = part->format;
  }
  if (bounds.min_length > bounds.max_length) return kNothing;
  const auto [known, fresh] =
      strings_.try_emplace({bounds.min_length, bounds.max_length, format, role});
  if (!fresh) return known->second;
  const bool has_escapes = role != Role::kText && syntax_.notation != Notation::kBraces;
  if (has_escapes && format.empty())
    return known->second = build_.string(bounds.min_length, bounds.max_length, kEnd);
  const std::string open = has_escapes ? "\"" : syntax_.quote;
  const int close = has_escapes
                        ? build_.literal(open, kEnd)
                        : build_.marker(role == Role::kText ? syntax_.value_close : open, kEnd);
  const int inside = format.empty()
                         ? characters_without(build_, string_ends(role), bounds.min_length,
                                              bounds.max_length, close)
                         : build_.pattern(format, close);
  return known->second = has_escapes ? build_.literal(open, inside) : build_.marker(open, inside);
}

// The first item and those of prefixItems are spelled out, and the rest counted.
int Compiler::array(const Parts& parts, const Bounds& bounds) {
  const int least = bounds.min_items, most = bounds.max_items;
  if (least > most) return kNothing;
  int listed = 1;
  for (const Schema* part : parts) listed = std::max<int>(listed, part->prefix_items.size());
  listed = std::min(listed, most);
  const auto item = [&](int index, int next) {
    Parts schemas;
    for (const Schema* part : parts) {
      const Schema* schema =
          index < std::ssize(part->prefix_items) ? part->prefix_items[index] : part->items;
      if (schema != nullptr) schemas.push_back(schema);
    }
    return value(schemas, next);
  };

  const int bracket = build_.literal("]", kEnd);
  const int close = build_.gap(bracket);
  int next = kNothing;  // the item after those written
  if (listed < most) {
    // The loop lies after an item, so that pruning sees when minItems cannot be met.
    const int loop = build_.add();
    next = item(listed, loop);
    build_.repeat(loop, least - listed - 1, most == kUnbounded ? most : most - listed - 1,
                  {.skips = {comma(next)}}, close);
  }
  for (int written = listed; written > 0; --written) {
    next = item(written - 1, build_.choice({comma(next), written >= least ? close : kNothing}));
  }
  return build_.literal("[", build_.gap(build_.choice({next, least == 0 ? bracket : kNothing})));
}

// The named properties in order, and then any others.
int Compiler::object(const Parts& parts, Role role) {
  std::vector<std::string> names;
  std::set<std::string_view> named, required;
  for (const Schema* part : parts) {
    if (!part->names) continue;
    for (const std::string& name : *part->names) {
      if (named.insert(name).second) names.push_back(name);
    }
  }
  for (const Schema* part : parts) {
    for (const std::string& name : part->required) {
      required.insert(name);
      if (named.insert(name).second) names.push_back(name);
    }
  }

  if (syntax_.sorts_keys)
    std::ranges::stable_sort(names, {}, [](const std::string& name) { return lower_case(name); });

  const std::string_view brackets = is_tagged(role) ? "" : role == Role::kArguments ? "()" : "{}";
  const int end = build_.literal(brackets.substr(brackets.size() / 2), kEnd);
  int close = is_tagged(role) ? end : build_.gap(end);
  int next = other_members(parts, names, role, close);
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    const std::string text = is_tagged(role)       ? *name
                             : has_bare_keys(role) ? key_in_quotes(*name, syntax_.quote)
                                                   : json_string(*name);
    const int own =
        member([&](int rest) { return build_.literal(text, rest); }, property_of(parts, *name),
               role, build_.choice({comma(next, role), close}));
    if (required.contains(*name)) close = next = kNothing;
    next = build_.choice({own, next});
  }
  next = build_.choice({next, required.empty() ? end : kNothing});
  return is_tagged(role) ? next : build_.literal(brackets.substr(0, 1), build_.gap(next));
}

template <class Key>
int Compiler::member(const Key& key, const Parts& values, Role role, int next) {
  if (!is_tagged(role))
    return key(
        build_.literal(role == Role::kArguments ? "=" : ":", build_.space(value(values, next))));
  const auto after_key = [&](std::string_view tag, int rest) {
    return markup(build_, tag.substr(tag.find(kKeySlot) + 1),
                  build_.literal(syntax_.value_lead, rest));
  };
  const int text = after_key(syntax_.text_key, value(values, next, Role::kText));
  const int other = after_key(
      syntax_.any_key, value(values, build_.marker(syntax_.value_close, next), Role::kNotText));
  return markup(build_, syntax_.text_key.substr(0, syntax_.text_key.find(kKeySlot)),
                key(build_.choice({text, other})));
}

int Compiler::other_members(const Parts& parts, const std::vector<std::string>& names, Role role,
                            int close) {
  Parts keys = {schemas_.of_type(kString)}, values;
  bool listed = false;
  for (const Schema* part : parts) {
    listed |= part->names.has_value();
    if (part->additional != nullptr) values.push_back(part->additional);
    if (part->property_names == nullptr) continue;
    if (!names.empty()) {
      refuse(*part, "propertyNames", "cannot be enforced beside named properties; keep one");
    }
    if (has_bare_keys(role))
      refuse(*part, "propertyNames",
             "cannot be enforced in the way that this model writes calls; remove it");
    keys.push_back(part->property_names);
  }
  // Who lists properties wants no others, unless they say so.
  if ((listed && values.empty()) || schemas_.alternatives(values).empty()) return kNothing;
  const int start = build_.add();
  const auto key = [&](int rest) {
    if (has_bare_keys(role)) return bare_key_except(build_, names, rest);
    return names.empty() ? value(keys, rest) : build_.string_except(names, rest);
  };
  build_.link(start, member(key, values, role, build_.choice({comma(start, role), close})));
  return start;
}

}  // namespace pd::grammar

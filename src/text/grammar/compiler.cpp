#include "text/grammar/compiler.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/utf8.h"
#include "text/grammar/text.h"
#include "text/grammar/validator.h"
#include "text/reply/pattern.h"

namespace pd::grammar {
namespace {

constexpr int kEnd = Rules::kEnd;
constexpr int kNothing = Rules::kNothing;

// Whether it has keywords for such values that rules never enforce.
bool needs_check(const Schema& schema, unsigned types) {
  const bool divides_all =
      schema.multiple_of == 0 || ((types & kFraction) == 0 && kOne % schema.multiple_of == 0);
  return schema.one_of_overlaps || schema.negated || schema.condition ||
         ((types & kInteger) != 0 && !divides_all) || ((types & kArray) != 0 && schema.contains) ||
         ((types & kObject) != 0 && !schema.dependents.empty());
}

std::vector<const Language*> languages_of(const Parts& parts) {
  std::vector<const Language*> languages;
  for (const Schema* part : parts) {
    if (part->format) languages.push_back(part->format);
    if (part->pattern) languages.push_back(&part->pattern->narrow);
  }
  return languages;
}

// For a key that matches this pattern, if any, and no other.
Parts values_matching(const Parts& parts, const Matches* pattern) {
  Parts values;
  for (const Schema* part : parts) {
    const auto found = std::ranges::find(part->pattern_properties, pattern,
                                         [](const auto& entry) { return entry.first; });
    const Schema* schema =
        found != part->pattern_properties.end() ? found->second : part->additional;
    if (schema != nullptr) values.push_back(schema);
  }
  return values;
}

const Language& bare_keys() {
  static const Language keys = matching(R"(^[\w.$\u00a1-\u{10ffff}-]+$)");
  return keys;
}

std::string key_in_quotes(const std::string& name, const std::string& quote) {
  if (bare_keys().has(name)) return name;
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
  return documents_.emplace_back(value({&schema}, next), Tool{"", &schema}).first;
}

int Compiler::arguments(const Tool& tool, int next) {
  const bool is_value =
      syntax_.notation == Notation::kJson || syntax_.notation == Notation::kBraces;
  const int start = value({tool.parameters, schemas_.of_type(kObject)}, next,
                          is_value ? Role::kValue : Role::kArguments);
  return documents_.emplace_back(start, tool).first;
}

Rules Compiler::finish(int start) && {
  while (!waiting_.empty()) {
    const auto [rule, node] = *waiting_.back();
    waiting_.pop_back();
    fill(node, rule.first, rule.second);
  }
  const std::vector<bool> live = build_.prune();
  for (const auto& [node, document] : documents_) {
    if (live[node]) continue;
    fail<UsageError>(
        "the schema at {} allows nothing: its keywords contradict each other, or it requires "
        "itself",
        document.parameters->place);
  }
  Rules rules = std::move(build_).finish(start);
  for (const auto& [node, document] : documents_) {
    if (!is_exact_)
      rules.unchecked.emplace(document.name,
                              std::shared_ptr<const Schema>(owner_, document.parameters));
  }
  return rules;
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
      if ((constant->type & bounds.types) != 0 && allows(parts, *constant))
        add_constant(rule, *constant, role);
    }
    return;
  }
  for (const Schema* part : parts) is_exact_ &= !needs_check(*part, bounds.types);
  if (bounds.types & kNull)
    build_.link(rule, build_.pattern(has_python_words() ? "null|None" : "null", kEnd));
  if (bounds.types & kBoolean)
    build_.link(rule, build_.pattern(has_python_words() ? "[tT]rue|[fF]alse" : "true|false", kEnd));
  if (bounds.types & kInteger) build_.link(rule, number(bounds));
  if (bounds.types & kString) build_.link(rule, string(parts, bounds, role));
  if (bounds.types & kArray) build_.link(rule, array(parts, bounds));
  if (bounds.types & kObject) build_.link(rule, object(parts, bounds, role));
}

bool Compiler::allows(const Parts& parts, const Constant& constant) {
  const OrderedJson json = OrderedJson::parse(constant.text);
  return std::ranges::none_of(parts, [&](const Schema* part) {
    return find_breach(*part, json, checking_steps_).has_value();
  });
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

Language Compiler::both(const Language& a, const Language& b) {
  Language result = a & b;
  schemas_.spend(result.size());
  return result;
}

int Compiler::string(const Parts& parts, const Bounds& bounds, Role role) {
  if (bounds.min_length > bounds.max_length) return kNothing;
  const std::vector<const Language*> languages = languages_of(parts);
  const auto [known, fresh] =
      strings_.try_emplace({bounds.min_length, bounds.max_length, languages, role});
  if (!fresh) return known->second;
  const bool has_escapes = role != Role::kText && syntax_.notation != Notation::kBraces;
  if (has_escapes && languages.empty())
    return known->second = build_.string(bounds.min_length, bounds.max_length, kEnd);

  Language language = Language::at_least(bounds.min_length);
  for (const Language* other : languages) language = both(language, *other);
  if (has_escapes) {
    return known->second = build_.literal(
               "\"", languages_.of(language, bounds.max_length, Strings::Escapes::kJson,
                                   build_.literal("\"", kEnd)));
  }
  for (const std::string& end : string_ends(role)) language = both(language, ~containing(end));
  const int close = build_.marker(role == Role::kText ? syntax_.value_close : syntax_.quote, kEnd);
  return known->second = build_.marker(
             syntax_.quote,
             languages_.of(language, bounds.max_length, Strings::Escapes::kNone, close));
}

// For uniqueItems: a node for each set of constants that may have been written, if they are few.
std::optional<int> Compiler::set_of_constants(const Parts& items, const Bounds& bounds) {
  constexpr std::size_t kMaxConstants = 8;
  const std::vector<Parts> alternatives = schemas_.alternatives(items);
  const auto constants =
      alternatives.size() == 1 ? constants_of(alternatives.front()) : std::nullopt;
  if (!constants || constants->size() > kMaxConstants) return std::nullopt;
  std::vector<int> rules;
  for (const Constant* constant : *constants) {
    const int rule = rules.emplace_back(build_.add());
    if (allows(alternatives.front(), *constant)) add_constant(rule, *constant, Role::kValue);
  }
  const int bracket = build_.literal("]", kEnd), close = build_.gap(bracket);
  std::vector<int> after(1U << rules.size(), kNothing);
  for (unsigned written = after.size(); written-- > 0;) {
    const int count = std::popcount(written);
    if (count > bounds.max_items) continue;
    const int more = build_.add();
    for (std::size_t i = 0; i < rules.size(); ++i) {
      if ((written >> i & 1) == 0)
        build_.link(more, build_.call({rules[i]}, after[written | 1U << i]));
    }
    const int end = count < bounds.min_items ? kNothing : count == 0 ? bracket : close;
    after[written] = build_.choice({count == 0 ? more : comma(more), end});
  }
  return build_.literal("[", build_.gap(after.front()));
}

// The first item and those of prefixItems are spelled out, and the rest counted.
int Compiler::array(const Parts& parts, const Bounds& bounds) {
  const int least = bounds.min_items, most = bounds.max_items;
  if (least > most) return kNothing;
  int listed = 1;
  for (const Schema* part : parts) listed = std::max<int>(listed, part->prefix_items.size());
  listed = std::min(listed, most);
  const auto items_at = [&](int index) {
    Parts schemas;
    for (const Schema* part : parts) {
      const Schema* schema =
          index < std::ssize(part->prefix_items) ? part->prefix_items[index] : part->items;
      if (schema != nullptr) schemas.push_back(schema);
    }
    return schemas;
  };
  const auto item = [&](int index, int next) { return value(items_at(index), next); };
  if (bounds.unique_items && most > 1) {
    const bool has_prefix =
        std::ranges::any_of(parts, [](const Schema* part) { return !part->prefix_items.empty(); });
    if (const std::optional<int> set =
            has_prefix ? std::nullopt : set_of_constants(items_at(0), bounds))
      return *set;
    is_exact_ = false;
  }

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
int Compiler::object(const Parts& parts, const Bounds& bounds, Role role) {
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
  // Other keys may repeat, so only one of them is sure to count.
  const int fewest = std::max<int>(required.size(), std::min(bounds.min_properties, 1));
  const int most = next == kNothing ? static_cast<int>(names.size()) : kUnbounded;
  is_exact_ &= fewest >= bounds.min_properties && most <= bounds.max_properties;
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    const std::string text = is_tagged(role)       ? *name
                             : has_bare_keys(role) ? key_in_quotes(*name, syntax_.quote)
                                                   : json_string(*name);
    const auto is_refused = [&](const Schema* part) {
      return part->property_names && find_breach(*part->property_names, *name, checking_steps_);
    };
    const int own =
        std::ranges::any_of(parts, is_refused)
            ? kNothing
            : member([&](int rest) { return build_.literal(text, rest); },
                     property_of(parts, *name), role, build_.choice({comma(next, role), close}));
    if (required.contains(*name)) close = next = kNothing;
    next = build_.choice({own, next});
  }
  next = build_.choice({next, fewest == 0 ? end : kNothing});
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

// The strings that the parts allow; none if that takes more than their own keywords to say.
std::optional<Language> Compiler::strings_of(const Parts& parts) {
  const std::vector<Parts> alternatives = schemas_.alternatives(parts);
  Language others = Language::at_least(0);  // that no alternative allows
  for (const Parts& alternative : alternatives) {
    const Bounds bounds = bounds_of(alternative);
    if (std::ranges::any_of(alternative,
                            [](const Schema* part) { return needs_check(*part, kString); }))
      return std::nullopt;
    Language allowed = Language::at_least(bounds.min_length);
    if (bounds.max_length != kUnbounded)
      allowed = both(allowed, ~Language::at_least(bounds.max_length + 1));
    for (const Language* language : languages_of(alternative)) allowed = both(allowed, *language);
    if (const auto constants = constants_of(alternative)) {
      std::vector<std::string> texts;
      for (const Constant* constant : *constants)
        texts.push_back(OrderedJson::parse(constant->text));
      allowed = both(allowed, Language::one_of(texts));
    }
    others = both(others, ~std::move(allowed));
  }
  return ~std::move(others);
}

// A key that is not named matches one of patternProperties, or none of them.
int Compiler::other_members(const Parts& parts, const std::vector<std::string>& names, Role role,
                            int close) {
  Parts key_schemas = {schemas_.of_type(kString)};
  std::vector<const Matches*> patterns = {nullptr};
  bool is_listed = false;
  for (const Schema* part : parts) {
    is_listed |= part->names.has_value() || !part->pattern_properties.empty();
    if (part->property_names != nullptr) key_schemas.push_back(part->property_names);
    for (const auto& [pattern, schema] : part->pattern_properties) {
      if (std::ranges::count(patterns, pattern) == 0) patterns.push_back(pattern);
    }
  }

  int start = kNothing;
  for (const Matches* pattern : patterns) {
    const Parts values = values_matching(parts, pattern);
    // Who lists properties wants no others, unless they say so.
    if ((is_listed && values.empty()) || schemas_.alternatives(values).empty()) continue;
    if (start == kNothing) start = build_.add();
    const auto key = [&](int rest) {
      if (!has_bare_keys(role) && names.empty() && patterns.size() == 1)
        return value(key_schemas, rest);
      const std::optional<Language> allowed = strings_of(key_schemas);
      is_exact_ &= allowed.has_value();
      static const Language printable = matching(R"(^[^\x00-\x1f]*$)");
      Language keys = both(has_bare_keys(role) ? bare_keys() : printable, ~Language::one_of(names));
      if (allowed) keys = both(keys, *allowed);
      for (const Matches* other : std::span(patterns).subspan(1))
        keys = both(keys, other == pattern ? other->narrow : ~other->wide);
      const std::string_view quote = has_bare_keys(role) ? "" : "\"";
      return build_.literal(quote, languages_.of(keys, kUnbounded, Strings::Escapes::kJson,
                                                 build_.literal(quote, rest)));
    };
    build_.link(start, member(key, values, role, build_.choice({comma(start, role), close})));
  }
  return start;
}

}  // namespace pd::grammar

#include "text/grammar/grammar.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/error.h"
#include "text/grammar/rules.h"
#include "text/grammar/schema.h"

namespace pd {
namespace grammar {
namespace {

constexpr int kEnd = Rules::kEnd;
constexpr int kNothing = Rules::kNothing;

// Turns schemas into rules: one for each alternative that a value has.
class Compiler {
 public:
  Rules json(const OrderedJson& schema) && {
    const int start = build_.gap(document({schemas_.read(schema, "#")}, kEnd));
    return std::move(*this).finish(start);
  }

  Rules calls(ToolStyle style, const OrderedJson& tools, bool several, bool or_text) && {
    if (style == ToolStyle::kNone) {
      fail<UsageError>(
          "the model's chat template has no tool calls that can be read; pass one that has with "
          "--chat-template");
    }
    const int again = build_.add();  // after a call
    const int one = tool_call(style, schemas_.read_tools(tools), again);
    if (style == ToolStyle::kLlama3) {
      build_.link(again, kEnd);
      const int start =
          build_.gap(build_.choice({one, build_.marker(kLlama3CallOpen, build_.gap(one))}));
      // A thought would hide the reply's opening; after_thinking() allows one.
      const std::string_view openings[] = {R"({"name")", R"({"type":"function")", kLlama3CallOpen,
                                           kThinkOpen};
      return std::move(*this).finish(or_text ? build_.choice({start, build_.text_except(openings)})
                                             : start);
    }
    const bool qwen = style == ToolStyle::kQwen;
    const std::string_view open = qwen ? kQwenCallOpen : kMistralCallOpen;
    const int opened = qwen ? build_.gap(one) : build_.space(build_.literal("[", build_.gap(one)));
    const int start = build_.gap(build_.marker(open, opened));
    if (qwen) {
      build_.link(again, build_.gap(build_.marker(
                             kQwenCallClose, build_.choice({kEnd, several ? start : kNothing}))));
    } else {
      build_.link(again, build_.gap(build_.literal("]", kEnd)));
      if (several) build_.link(again, comma(one));
    }
    return std::move(*this).finish(or_text ? build_.text_until(open, true, opened) : start);
  }

 private:
  int tool_call(ToolStyle style, const std::vector<Tool>& tools, int next) {
    const bool llama = style == ToolStyle::kLlama3;
    int close = build_.gap(build_.literal("}", next));
    if (style == ToolStyle::kMistral) {
      close =
          build_.choice({close, comma(member("id", build_.pattern("\"[0-9a-zA-Z]{9}\"", close)))});
    }
    const int names = build_.add();
    for (const Tool& tool : tools) {
      const int arguments = document({tool.parameters, schemas_.of_type(kObject)}, close);
      build_.link(names,
                  build_.literal(json_string(tool.name),
                                 comma(member(llama ? "parameters" : "arguments", arguments))));
    }
    const int name = member("name", names);
    const int type = llama ? member("type", build_.literal("\"function\"", comma(name))) : kNothing;
    return build_.literal("{", build_.gap(build_.choice({name, type})));
  }

  // A value that must be possible.
  int document(const Parts& parts, int next) {
    return documents_.emplace_back(value(parts, next), parts.front()).first;
  }

  Rules finish(int start) && {
    while (!waiting_.empty()) {
      const auto [parts, rule] = *waiting_.back();
      waiting_.pop_back();
      fill(rule, parts);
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

  int value(const Parts& parts, int next) {
    std::vector<int> rules;
    for (const Parts& alternative : schemas_.alternatives(parts)) {
      const auto [rule, fresh] = rules_.try_emplace(alternative);
      if (fresh) {
        rule->second = build_.add();
        waiting_.push_back(&*rule);
      }
      rules.push_back(rule->second);
    }
    return build_.call(std::move(rules), next);
  }

  int comma(int next) { return build_.literal(",", build_.gap(next)); }
  int colon(int next) { return build_.literal(":", build_.space(next)); }
  int member(const std::string& name, int next) {
    return build_.literal(json_string(name), colon(next));
  }

  void fill(int rule, const Parts& parts) {
    for (const Schema* part : parts) {
      const std::size_t listed = part->required.size() + part->properties.size() +
                                 part->prefix_items.size() +
                                 (part->constants ? part->constants->size() : 0);
      schemas_.spend((1 + listed) * parts.size());
    }
    const Bounds bounds = bounds_of(parts);
    if (const auto constants = constants_of(parts)) {
      for (const Constant* constant : *constants) {
        if (fits(*constant, parts, bounds)) spell(rule, constant->text);
      }
      return;
    }
    if (bounds.types & kNull) build_.link(rule, build_.literal("null", kEnd));
    if (bounds.types & kBoolean) build_.link(rule, build_.pattern("true|false", kEnd));
    if (bounds.types & kInteger) build_.link(rule, number(bounds));
    if (bounds.types & kString) build_.link(rule, string(parts, bounds));
    if (bounds.types & kArray) build_.link(rule, array(parts, bounds));
    if (bounds.types & kObject) build_.link(rule, object(parts));
  }

  static bool fits(const Constant& constant, const Parts& parts, const Bounds& bounds) {
    for (const Schema* part : parts) {
      if ((part->described & constant.type) != 0 ||
          (constant.type == kString && !part->format.empty())) {
        refuse(
            *part, "enum",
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

  // Adds compact JSON to a rule's trie, with room for a space after each comma and colon.
  void spell(int node, std::string_view text) {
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

  int number(const Bounds& bounds) {
    const bool whole = (bounds.types & kFraction) == 0;
    const auto [known, fresh] = numbers_.try_emplace({bounds.low, bounds.high, whole});
    if (fresh) known->second = build_.number(bounds.low, bounds.high, whole, kEnd);
    return known->second;
  }

  int string(const Parts& parts, const Bounds& bounds) {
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
        strings_.try_emplace({bounds.min_length, bounds.max_length, format});
    if (!fresh) return known->second;
    if (format.empty()) {
      return known->second = build_.string(bounds.min_length, bounds.max_length, kEnd);
    }
    return known->second = build_.literal("\"", build_.pattern(format, build_.literal("\"", kEnd)));
  }

  // The first item and those of prefixItems are spelled out, and the rest counted.
  int array(const Parts& parts, const Bounds& bounds) {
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
  int object(const Parts& parts) {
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

    const int brace = build_.literal("}", kEnd);
    int close = build_.gap(brace);
    int next = other_members(parts, names, close);
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      const int own =
          member(*name, value(property_of(parts, *name), build_.choice({comma(next), close})));
      if (required.contains(*name)) close = next = kNothing;
      next = build_.choice({own, next});
    }
    return build_.literal("{",
                          build_.gap(build_.choice({next, required.empty() ? brace : kNothing})));
  }

  int other_members(const Parts& parts, const std::vector<std::string>& names, int close) {
    Parts keys = {schemas_.of_type(kString)}, values;
    bool listed = false;
    for (const Schema* part : parts) {
      listed |= part->names.has_value();
      if (part->additional != nullptr) values.push_back(part->additional);
      if (part->property_names == nullptr) continue;
      if (!names.empty()) {
        refuse(*part, "propertyNames", "cannot be enforced beside named properties; keep one");
      }
      keys.push_back(part->property_names);
    }
    // Who lists properties wants no others, unless they say so.
    if ((listed && values.empty()) || schemas_.alternatives(values).empty()) return kNothing;
    const int start = build_.add();
    const int rest = colon(value(values, build_.choice({comma(start), close})));
    build_.link(start, names.empty() ? value(keys, rest) : build_.string_except(names, rest));
    return start;
  }

  Schemas schemas_;
  Builder build_;
  std::map<Parts, int> rules_;
  std::vector<const std::pair<const Parts, int>*> waiting_;  // rules yet to be filled
  std::vector<std::pair<int, const Schema*>> documents_;
  std::map<std::tuple<Fixed, Fixed, bool>, int> numbers_;
  std::map<std::tuple<int, int, std::string_view>, int> strings_;
};

std::shared_ptr<const Rules> shared(Rules rules) {
  return std::make_shared<const Rules>(std::move(rules));
}

}  // namespace
}  // namespace grammar

Grammar Grammar::json(const OrderedJson& schema) {
  return Grammar(grammar::shared(grammar::Compiler().json(schema)));
}

Grammar Grammar::one_of(std::span<const std::string> texts) {
  if (texts.empty()) fail<UsageError>("there is nothing to choose from");
  grammar::Builder build;
  const int start = build.add();
  for (const std::string& text : texts) {
    int node = start;
    for (const char byte : text) node = build.extend(node, byte);
    build.link(node, grammar::Rules::kEnd);
  }
  return Grammar(grammar::shared(std::move(build).finish(start)));
}

Grammar Grammar::tool_calls(ToolStyle style, const OrderedJson& tools, bool several) {
  return Grammar(grammar::shared(grammar::Compiler().calls(style, tools, several, false)));
}

Grammar Grammar::text_or_tool_calls(ToolStyle style, const OrderedJson& tools, bool several) {
  return Grammar(grammar::shared(grammar::Compiler().calls(style, tools, several, true)));
}

Grammar Grammar::either(const Grammar& a, const Grammar& b) {
  grammar::Builder build(*a.rules_);
  const int start = build.choice({a.rules_->start, build.include(*b.rules_)});
  return Grammar(grammar::shared(std::move(build).finish(start)));
}

Grammar Grammar::after_thinking(bool already_open) const {
  grammar::Builder build(*rules_);
  int start = build.text_until(kThinkClose, false, rules_->start);
  if (!already_open) {
    start = build.choice({rules_->start, build.gap(build.marker(kThinkOpen, start))});
  }
  return Grammar(grammar::shared(std::move(build).finish(start)));
}

}  // namespace pd

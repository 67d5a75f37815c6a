#include "text/chat/jinja/methods.h"

#include <algorithm>

#include "text/chat/jinja/formatting.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

struct Call {
  const Value& self;
  std::string_view name;
  const Arguments& arguments;
  Budget& budget;

  std::string_view text() const { return self.as_string(); }
  Value like_self(MarkedText text) const { return Value::string(std::move(text), self.kind()); }
  // `piece` is a view into text().
  Value like_self(std::string_view piece) const { return like_self(self.as_marked().part(piece)); }
  auto bind(std::initializer_list<std::string_view> names, std::size_t required = 0) const {
    return arguments.bind(name, names, required);
  }
  void add(Values& parts, std::string_view part) const {
    check_size(parts.size(), kItemBytes);
    budget.spend_steps(2);
    parts.push_back(like_self(part));
  }
};

Value strip(const Call& call) {
  const auto slots = call.bind({"chars"});
  const std::string* chars = given(slots[0]) ? &slots[0]->as_string() : nullptr;
  const auto unwanted = [&](char32_t character) {
    if (!chars) return is_space(character);
    call.budget.spend_bytes(chars->size());
    return chars->find(encode(character)) != kNotFound;
  };
  std::string_view text = call.text();
  if (call.name != "rstrip") {
    for (std::string_view rest = text; !rest.empty() && unwanted(pop_front(rest));) text = rest;
  }
  if (call.name != "lstrip") {
    for (std::string_view rest = text; !rest.empty() && unwanted(pop_back(rest));) text = rest;
  }
  return call.like_self(text);
}

Values split_at_spaces(const Call& call, std::int64_t most, bool backwards) {
  const auto trim = backwards ? trim_right : trim_left;
  const auto pop = backwards ? pop_back : pop_front;
  Values parts;
  for (std::string_view text = trim(call.text()); !text.empty();) {
    std::string_view rest = text;
    const bool last = static_cast<std::int64_t>(parts.size()) == most;
    for (std::string_view next = rest; !next.empty() && (!is_space(pop(next)) || last);)
      rest = next;
    call.add(parts, text.substr(backwards ? rest.size() : 0, text.size() - rest.size()));
    text = trim(rest);
  }
  return parts;
}

Values split_at(const Call& call, std::string_view separator, std::int64_t most, bool backwards) {
  if (separator.empty()) fail("'{}' got an empty separator", call.name);
  Values parts;
  std::string_view text = call.text();
  while (static_cast<std::int64_t>(parts.size()) != most) {
    const std::size_t at = (backwards ? find_last_text : find_text)(text, separator, call.budget);
    if (at == kNotFound) break;
    const std::string_view before = text.substr(0, at);
    const std::string_view after = text.substr(at + separator.size());
    call.add(parts, backwards ? after : before);
    text = backwards ? before : after;
  }
  call.add(parts, text);
  return parts;
}

Value split(const Call& call) {
  const auto slots = call.bind({"sep", "maxsplit"});
  const std::int64_t most = slots[1] ? slots[1]->as_integer() : -1;
  const bool backwards = call.name == "rsplit";
  Values parts = given(slots[0]) ? split_at(call, slots[0]->as_string(), most, backwards)
                                 : split_at_spaces(call, most, backwards);
  if (backwards) std::reverse(parts.begin(), parts.end());
  return Value::sequence(std::move(parts));
}

Value partition(const Call& call) {
  const Value separator = *call.bind({"sep"}, 1)[0];
  const bool backwards = call.name == "rpartition";
  Values parts = split_at(call, separator.as_string(), 1, backwards);
  parts.insert(parts.begin() + 1, parts.size() == 2 ? separator : call.like_self(""));
  parts.resize(3, call.like_self(""));
  if (backwards) std::reverse(parts.begin(), parts.end());
  return Value::sequence(std::move(parts), Kind::kTuple);
}

Value split_lines(const Call& call) {
  constexpr std::u32string_view kLineEnds = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  const bool keep_ends = enabled(call.bind({"keepends"})[0]);
  Values lines;
  std::string_view text = call.text();
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t size = text.size() - rest.size();
    if (rest.starts_with("\r\n")) rest.remove_prefix(1);
    if (kLineEnds.find(pop_front(rest)) == kNotFound) continue;
    call.add(lines, text.substr(0, keep_ends ? text.size() - rest.size() : size));
    text = rest;
  }
  if (!text.empty()) call.add(lines, text);
  return Value::sequence(std::move(lines));
}

// The part of the receiver that a search's `start` and `end` leave.
Value window(const Call& call, const std::optional<Value>& start, const std::optional<Value>& end) {
  const Value none = Value::none();
  if (!start && !end) return call.self;
  return get_slice(call.self, start.value_or(none), end.value_or(none), none, call.budget);
}

Value has_affix(const Call& call) {
  const auto slots = call.bind({"affix", "start", "end"}, 1);
  const Value text = window(call, slots[1], slots[2]);
  for (const Value& affix : slots[0]->is(Kind::kTuple) ? slots[0]->items() : Values{*slots[0]}) {
    call.budget.spend_bytes(kBytesPerStep + affix.text_size());
    if (call.name == "startswith" ? text.as_string().starts_with(affix.as_string())
                                  : text.as_string().ends_with(affix.as_string())) {
      return Value::boolean(true);
    }
  }
  return Value::boolean(false);
}

Value remove_affix(const Call& call) {
  const std::string affix = call.bind({"affix"}, 1)[0]->as_string();
  std::string_view text = call.text();
  if (call.name == "removeprefix" && text.starts_with(affix)) text.remove_prefix(affix.size());
  if (call.name == "removesuffix" && text.ends_with(affix)) text.remove_suffix(affix.size());
  return call.like_self(text);
}

Value find(const Call& call) {
  const auto slots = call.bind({"sub", "start", "end"}, 1);
  const Value searched = window(call, slots[1], slots[2]);
  const std::string_view text = searched.as_string();
  const auto search = call.name.starts_with('r') ? find_last_text : find_text;
  const std::size_t at = search(text, slots[0]->as_string(), call.budget);
  if (at == kNotFound && call.name.ends_with("index")) fail("'{}' found nothing", call.name);
  if (at == kNotFound) return Value::integer(-1);
  const std::size_t skipped = given(slots[1]) ? window(call, {}, slots[1]).length() : 0;
  return Value::integer(skipped + count_characters(text.substr(0, at)));
}

Value count_text(const Call& call) {
  const auto slots = call.bind({"sub", "start", "end"}, 1);
  const Value text = window(call, slots[1], slots[2]);
  const std::string& part = slots[0]->as_string();
  if (part.empty()) return Value::integer(text.length() + 1);
  const std::size_t left = replace_text(text.as_marked(), part, {}, -1, call.budget).size();
  return Value::integer((text.text_size() - left) / part.size());
}

Value replace_method(const Call& call) {
  const auto slots = call.bind({"old", "new", "count"}, 2);
  return call.like_self(replace_text(call.self.as_marked(), slots[0]->as_string(),
                                     slots[1]->as_marked(), slots[2] ? slots[2]->as_integer() : -1,
                                     call.budget));
}

Value join_method(const Call& call) {
  MarkedText text;
  bool first = true;
  for (const Value& part : call.bind({"iterable"}, 1)[0]->iterate(call.budget)) {
    if (!std::exchange(first, false)) append(text, call.self.as_marked());
    append(text, part.as_marked());
  }
  return call.like_self(std::move(text));
}

Value format_method(const Call& call) {
  return call.like_self(format_braces(call.self.as_marked(), call.arguments, call.budget));
}

template <Case wanted>
Value recase(const Call& call) {
  call.bind({});
  call.budget.spend_bytes(8 * call.text().size());  // Each character is looked up in tables.
  return call.like_self(MarkedText(change_case(call.text(), wanted), call.self.origin()));
}

template <Case wanted, Case other>
Value is_in_case(const Call& call) {
  return Value::boolean(recase<wanted>(call).as_string() == call.text() &&
                        recase<other>(call).as_string() != call.text());
}

bool is_letter_or_digit(char32_t character) { return is_letter(character) || is_digit(character); }

template <bool (*accepts)(char32_t)>
Value consists_of(const Call& call) {
  call.bind({});
  for (std::string_view rest = call.text(); !rest.empty();) {
    if (!accepts(pop_front(rest))) return Value::boolean(false);
  }
  return Value::boolean(!call.text().empty());
}

Value search_sequence(const Call& call) {
  const Value wanted = *call.bind({"value"}, 1)[0];
  std::int64_t count = 0;
  for (std::size_t at = 0; at < call.self.items().size(); ++at) {
    if (!equal(call.self.items()[at], wanted, call.budget)) continue;
    if (call.name == "index") return Value::integer(at);
    ++count;
  }
  if (call.name == "index") fail("'index' found nothing");
  return Value::integer(count);
}

Value get(const Call& call) {
  const auto slots = call.bind({"key", "default"}, 1);
  const Value* entry = find_entry(call.self, *slots[0], call.budget);
  return entry ? *entry : slots[1].value_or(Value::none());
}

Value view(const Call& call) {
  call.bind({});
  call.budget.spend_steps(call.self.length());
  if (call.name == "items") return Value::sequence(dict_items(call.self, call.budget), Kind::kView);
  return Value::sequence(call.name == "keys" ? call.self.items() : call.self.values(), Kind::kView);
}

Value copy(const Call& call) {
  call.bind({});
  return call.self;
}

struct Method {
  Kind receiver;
  std::string_view name;
  Value (*function)(const Call&);
};

constexpr Method kMethods[] = {
    {Kind::kString, "capitalize", recase<Case::kCapitalized>},
    {Kind::kString, "count", count_text},
    {Kind::kString, "endswith", has_affix},
    {Kind::kString, "find", find},
    {Kind::kString, "format", format_method},
    {Kind::kString, "index", find},
    {Kind::kString, "isalnum", consists_of<is_letter_or_digit>},
    {Kind::kString, "isalpha", consists_of<is_letter>},
    {Kind::kString, "isdigit", consists_of<is_digit>},
    {Kind::kString, "islower", is_in_case<Case::kLower, Case::kUpper>},
    {Kind::kString, "isspace", consists_of<is_space>},
    {Kind::kString, "isupper", is_in_case<Case::kUpper, Case::kLower>},
    {Kind::kString, "join", join_method},
    {Kind::kString, "lower", recase<Case::kLower>},
    {Kind::kString, "lstrip", strip},
    {Kind::kString, "partition", partition},
    {Kind::kString, "removeprefix", remove_affix},
    {Kind::kString, "removesuffix", remove_affix},
    {Kind::kString, "replace", replace_method},
    {Kind::kString, "rfind", find},
    {Kind::kString, "rindex", find},
    {Kind::kString, "rpartition", partition},
    {Kind::kString, "rsplit", split},
    {Kind::kString, "rstrip", strip},
    {Kind::kString, "split", split},
    {Kind::kString, "splitlines", split_lines},
    {Kind::kString, "startswith", has_affix},
    {Kind::kString, "strip", strip},
    {Kind::kString, "title", recase<Case::kTitle>},
    {Kind::kString, "upper", recase<Case::kUpper>},
    {Kind::kList, "copy", copy},
    {Kind::kList, "count", search_sequence},
    {Kind::kList, "index", search_sequence},
    {Kind::kTuple, "count", search_sequence},
    {Kind::kTuple, "index", search_sequence},
    {Kind::kDict, "copy", copy},
    {Kind::kDict, "get", get},
    {Kind::kDict, "items", view},
    {Kind::kDict, "keys", view},
    {Kind::kDict, "values", view},
};

const Method* find_method(const Value& receiver, std::string_view name) {
  const Kind kind = receiver.is_string() ? Kind::kString : receiver.kind();
  for (const Method& method : kMethods) {
    if (method.receiver == kind && method.name == name) return &method;
  }
  return nullptr;
}

}  // namespace

bool has_method(const Value& receiver, std::string_view name) {
  return find_method(receiver, name) != nullptr;
}

Value call_method(const Value& receiver, std::string_view name, const Arguments& arguments,
                  Budget& budget) {
  const Method* method = find_method(receiver, name);
  if (!method) fail("the method '{}' of {} is not supported", name, receiver.type_name());
  Value result = method->function({receiver, name, arguments, budget});
  budget.spend_bytes(receiver.text_size() + result.text_size());
  return result;
}

}  // namespace pd::jinja

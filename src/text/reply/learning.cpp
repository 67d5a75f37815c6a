#include "text/reply/learning.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "text/reply/pattern.h"
#include "text/reply/reply.h"

namespace pd {
namespace {

using View = std::string_view;

// Beside the slots of patterns.
constexpr char kValue = '\5';
constexpr char kThought = '\6';
constexpr char kAnswer = '\7';

constexpr View kQuestion = "ProbeQuestion";
constexpr std::array<View, 2> kNames = {"probe_tool_one", "probe_tool_two"};
constexpr std::array<View, 2> kIds = {"ProbeId1x", "ProbeId2x"};
constexpr std::pair<View, char> kSlots[] = {{kNames[0], kNameSlot},     {kNames[1], kNameSlot},
                                            {kIds[0], kWordSlot},       {kIds[1], kWordSlot},
                                            {"zulu_key", kKeySlot},     {"alpha_key", kKeySlot},
                                            {"ProbeValue", kValue},     {"74310586", kValue},
                                            {"ProbeThought", kThought}, {"ProbeAnswer", kAnswer}};

// The rest of this file compares patterns unit by unit, whatever their white space.
bool same_unit(View a, View b) { return trim_start(a) == trim_start(b); }

View up_to_unit(View text, const std::vector<View>& units, std::size_t count) {
  return count == 0 ? text.substr(0, 0) : text.substr(0, units[count - 1].end() - text.begin());
}

View common_start(View a, View b) {
  const std::vector<View> first = units_of(a);
  return up_to_unit(a, first,
                    std::ranges::mismatch(first, units_of(b), same_unit).in1 - first.begin());
}

// `a` without as much of its end as `b` ends with too.
View without_common_end(View a, View b) {
  const std::vector<View> first = units_of(a), second = units_of(b);
  return up_to_unit(a, first,
                    first.rend() - std::mismatch(first.rbegin(), first.rend(), second.rbegin(),
                                                 second.rend(), same_unit)
                                       .first);
}

bool same(View a, View b) { return std::ranges::equal(units_of(a), units_of(b), same_unit); }
bool starts_as(View text, View start) { return same(common_start(text, start), start); }
View without_start(View text, View start) {
  return starts_as(text, start) ? text.substr(common_start(text, start).size()) : text;
}
View before(View text, char slot) { return text.substr(0, text.find(slot)); }
View after(View text, char slot) {
  return text.substr(std::min(text.find(slot), text.size() - 1) + 1);
}
bool has(View text, char slot) { return text.find(slot) != text.npos; }
Pattern trimmed(View text) { return Pattern(trim_end(trim_start(text))); }

Pattern with_slots(std::string text) {
  for (const auto& [word, slot] : kSlots) {
    for (std::size_t at = 0; (at = text.find(word, at)) != text.npos;)
      text.replace(at, word.size(), 1, slot);
  }
  Pattern result;
  for (const View unit : units_of(text)) {
    const View core = trim_start(unit);
    result += core.size() == 1 && core[0] >= '0' && core[0] <= '2'
                  ? Pattern(unit.substr(0, unit.size() - 1)) + kNumberSlot
                  : Pattern(unit);
  }
  return result;
}

OrderedJson calling(std::initializer_list<OrderedJson> arguments) {
  OrderedJson message = {{"content", ""}};
  for (const OrderedJson& one : arguments) {
    OrderedJson& calls = message["tool_calls"];
    calls.push_back(probe_call(static_cast<int>(calls.size()), one));
  }
  return message;
}

OrderedJson one_text() { return OrderedJson::object({{"zulu_key", "ProbeValue"}}); }

class Learner {
 public:
  Learner(const Render& render, std::span<const std::string> ends) : render_(render), ends_(ends) {}

  ReplySyntax learn() && {
    const OrderedJson answer = {{"content", "ProbeAnswer"}};
    const auto thinking = [](OrderedJson message) {
      message["reasoning_content"] = "ProbeThought";
      return message;
    };
    const std::array whole = {turn(answer), turn(calling({one_text()})), turn(thinking(answer)),
                              turn(thinking(calling({one_text()})))};
    const std::array prompts = {with_slots(rendered({}, true)), with_slots(rendered({}, false)),
                                with_slots(rendered({}, std::nullopt))};
    if (!has(whole[0], kAnswer)) return {};
    header_ = common_start(prompts[0], whole[0]);
    for (const Pattern& other : {prompts[1], prompts[2], whole[1], whole[2], whole[3]}) {
      if (const View common = common_start(header_, other); !common.empty())
        header_ = Pattern(common);
    }
    turn_end_ = after(whole[0], kAnswer);
    learn_thinking(whole, prompts[0]);

    if (const Pattern open = trimmed(before(body_of(whole[0]), kAnswer)); !open.empty())
      syntax_.answer_opens = {open};
    if (const View close = without_turn_end(turn_end_, false);
        !syntax_.answer_opens.empty() || is_marker(close))
      syntax_.answer_close = trimmed(close);
    // Otherwise the model would not go on as these turns do.
    const bool goes_on = std::ranges::any_of(prompts, [&](const Pattern& prompt) {
      return units_of(without_start(body_of(prompt),
                                    syntax_.answer_opens.empty() ? "" : syntax_.answer_opens[0]))
          .empty();
    });
    if (!goes_on) syntax_.answer_opens.clear();
    syntax_.has_channels =
        !syntax_.answer_opens.empty() &&
        (units_of(syntax_.think_close).size() > 1 || starts_as(header_, syntax_.think_close));
    if (goes_on && has(whole[1], kValue)) learn_calls(body_of(whole[1]));
    if (syntax_.calls && !reads_calls_back()) syntax_.calls.reset();
    return std::move(syntax_);
  }

 private:
  // What follows the question: the assistant's message, or without one the generation prompt.
  std::string rendered(OrderedJson message, std::optional<bool> thinks = true) const {
    OrderedJson conversation = {{"messages", {{{"role", "user"}, {"content", kQuestion}}}}};
    if (thinks) conversation["enable_thinking"] = conversation["thinking"] = *thinks;
    const bool to_go_on = message.is_null();
    if (!to_go_on) conversation["messages"].emplace_back(std::move(message))["role"] = "assistant";
    conversation["tools"] = probe_tools();
    const std::string text = render_(std::move(conversation), to_go_on).value_or("");
    const std::size_t at = text.rfind(kQuestion);
    return at == text.npos ? "" : text.substr(at + kQuestion.size());
  }

  Pattern turn(OrderedJson message) const { return with_slots(rendered(std::move(message))); }

  // Without the header, and without an empty thought.
  View body_of(View turn) const {
    return without_start(without_start(without_start(turn, header_), syntax_.think_open),
                         syntax_.think_close);
  }

  View without_turn_end(View text, bool has_calls = true) const {
    std::size_t end = text.npos;
    for (const std::string& token : ends_) end = std::min(end, text.find(token));
    if (end != text.npos) return text.substr(0, end);
    return has_calls ? without_common_end(text, turn_end_) : "";
  }

  // The turns are an answer and a call, and then both again after a thought.
  void learn_thinking(const std::array<Pattern, 4>& turns, View prompt) {
    const bool with_answer = has(before(turns[2], kAnswer), kThought) && has(turns[2], kAnswer);
    const bool with_call = has(before(turns[3], kNameSlot), kThought) && has(turns[3], kNameSlot);
    Pattern open(without_start(before(turns[with_answer ? 2 : 3], kThought), header_));
    if (!with_answer && !with_call) open.clear();
    if (const std::vector<View> units = units_of(header_);
        units_of(open).empty() && !units.empty()) {
      const bool shown = with_answer || with_call;
      if (shown) open = without_start(prompt, header_);
      if (starts_as(after(turns[with_answer ? 2 : 3], kThought), open)) open.clear();
      // Some templates open a thought in every turn.
      if (shown ? units_of(open).empty() && is_marker(units.back())
                : same_unit(units.back(), syntax_.think_open)) {
        open = units.back();
        header_.resize(header_.size() - open.size());
      }
      if (!shown) return;
    }

    const View to_answer = before(after(turns[2], kThought), kAnswer);
    const View to_call = before(after(turns[3], kThought), kNameSlot);
    const View plain =
        without_start(with_call ? before(turns[1], kNameSlot) : before(turns[0], kAnswer), header_);
    const View between = with_call ? to_call : to_answer;
    View close = without_common_end(between, plain);
    if (units_of(close).empty()) {
      close = !with_call ? between
              : with_answer
                  ? common_start(to_answer, to_call)
                  : up_to_unit(between, units_of(between), units_of(between).empty() ? 0 : 1);
    }
    if (units_of(open).empty() || units_of(close).empty()) return;
    syntax_.think_open = trimmed(open);
    syntax_.think_close = trimmed(close);
  }

  void learn_calls(View one) {
    CallSyntax calls;
    // Both are without the arguments, but for their closing bracket.
    View opening = trim_end(before(one, kKeySlot));
    View rest = after(one, kValue);
    const View quote = trim_start(before(after(one, kKeySlot), kValue));
    View arguments_end;
    if (ends_as("{\"", opening) && same(quote, "\":\"")) {
      opening = without_common_end(opening, "{\"");
      arguments_end = "\"}";
    } else if (opening.ends_with('(') && quote.starts_with('=')) {
      calls.notation = Notation::kPython;
      opening.remove_suffix(1);
      arguments_end = rest.substr(0, rest.find(')') + 1);
    } else if (opening.ends_with('{') && quote.starts_with(':') && is_marker(quote.substr(1))) {
      calls.notation = Notation::kBraces;
      calls.quote = trimmed(quote.substr(1));
      opening.remove_suffix(1);
      arguments_end = rest.substr(0, rest.find('}') + 1);
    } else {
      if (!learn_tags(one, calls)) return;
      opening = without_common_end(opening, before(calls.text_key, kKeySlot));
      arguments_end = calls.value_close;
    }
    const std::string unsorted =
        rendered(calling({{{"zulu_key", "ProbeValue"}, {"alpha_key", "ProbeValue"}}}));
    calls.sorts_keys = unsorted.find("alpha_key") < unsorted.find("zulu_key");

    rest = without_turn_end(without_start(rest, arguments_end));
    // An object that has the name as one of its values, and whose last key is for the arguments.
    const View object = opening.substr(std::min(opening.rfind('{'), opening.size()));
    if (calls.notation == Notation::kJson && has(object, kNameSlot) &&
        has(before(object, kNameSlot), ':')) {
      calls.head = object;
      calls.tail = rest.substr(0, rest.find('}') + 1);
      opening.remove_suffix(object.size());
      rest.remove_prefix(calls.tail.size());
    }
    if (!has(opening, kNameSlot) && !calls.is_object()) return;
    calls.openings = {trimmed(opening)};
    calls.close = trim_end(rest);

    const Pattern two = turn(calling({one_text(), one_text()}));
    if (View between = after(two, kValue); has(between, kValue)) {
      between = without_start(without_start(before(between, kKeySlot), arguments_end), calls.tail);
      const View own = without_start(before(one, kKeySlot), opening);
      between = up_to_unit(
          between, units_of(between),
          units_of(between).size() - std::min(units_of(own).size(), units_of(between).size()));
      calls.close = common_start(rest, between);
      calls.next = trimmed(without_start(between, calls.close));
      calls.end = trim_end(without_start(rest, calls.close));
      if (!has(*calls.next, kNameSlot) && !calls.is_object()) return;
    }
    if (calls.notation != Notation::kTagged || !calls.close.empty())
      syntax_.calls = std::move(calls);
  }

  bool learn_tags(View one, CallSyntax& calls) const {
    const Pattern two = turn(calling({{{"zulu_key", "ProbeValue"}, {"alpha_key", "ProbeValue"}}}));
    const Pattern number = turn(calling({OrderedJson::object({{"zulu_key", 74310586}})}));
    const View between = before(after(two, kValue), kValue);
    calls.notation = Notation::kTagged;
    calls.value_close = common_start(between, after(one, kValue));
    calls.text_key = between.substr(calls.value_close.size());
    if (calls.value_close.empty() || std::ranges::count(calls.text_key, kKeySlot) != 1)
      return false;
    calls.value_lead = calls.text_key.substr(trim_end(calls.text_key).size());
    calls.value_trail = calls.value_close.substr(0, calls.value_close.find_first_not_of(kSpaces));

    // Some tags name the type.
    const std::vector<View> for_text = units_of(after(calls.text_key, kKeySlot));
    const std::vector<View> for_number = units_of(before(after(number, kKeySlot), kValue));
    if (for_text.size() != for_number.size()) return false;
    calls.any_key = Pattern(before(calls.text_key, kKeySlot)) + kKeySlot;
    for (std::size_t i = 0; i < for_text.size(); ++i)
      calls.any_key += same_unit(for_text[i], for_number[i]) ? for_text[i] : View(&kWordSlot, 1);
    calls.any_key += calls.value_lead;
    return true;
  }

  bool reads_calls_back() const {
    const OrderedJson first = {{"alpha_key", "a b"},
                               {"count", 7},
                               {"list", {true, "c", OrderedJson::object({{"k", 1.5}})}}};
    const OrderedJson none = OrderedJson::object();
    const bool several = syntax_.calls->next.has_value();
    const std::string text = rendered(several ? calling({first, none}) : calling({first}));
    auto tools = std::make_shared<ToolTable>();
    for (const View name : kNames) tools->add(std::string(name), none);
    ReplyParser parser({std::make_shared<ReplySyntax>(syntax_), tools, false, false});
    std::vector<std::string> found;
    const View body = body_of(text);
    for (const ReplyDelta& delta : parser.push(body)) {
      if (delta.kind == ReplyDelta::Kind::kCallArguments) found.push_back(delta.text);
      if (delta.kind == ReplyDelta::Kind::kContent && found.empty()) return false;
    }
    const auto is = [&](std::size_t i, const Json& wanted) {
      return Json::parse(found[i], nullptr, false) == wanted;
    };
    return found.size() == (several ? 2 : 1) && is(0, first) && (!several || is(1, none));
  }

  const Render& render_;
  std::span<const std::string> ends_;
  Pattern header_;    // from the end of a question to where the model's own text begins
  Pattern turn_end_;  // after an answer
  ReplySyntax syntax_;
};

}  // namespace

OrderedJson probe_tools() {
  OrderedJson tools = OrderedJson::array();
  for (const View name : kNames) {
    const OrderedJson word = {{"type", "string"}, {"description", "A word."}};
    const OrderedJson parameters = {{"type", "object"},
                                    {"properties", {{"zulu_key", word}}},
                                    {"required", OrderedJson::array()}};
    tools.push_back(
        {{"type", "function"},
         {"function", {{"name", name}, {"description", "Probes."}, {"parameters", parameters}}}});
  }
  return tools;
}

OrderedJson probe_call(int index, OrderedJson arguments) {
  return {{"type", "function"},
          {"function", {{"name", kNames.at(index)}, {"arguments", std::move(arguments)}}},
          {"id", kIds.at(index)}};
}

ReplySyntax learn_syntax(const Render& render, std::span<const std::string> ends) {
  return Learner(render, ends).learn();
}

}  // namespace pd

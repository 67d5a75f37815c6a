#include "text/reply/dialect.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/utf8.h"
#include "text/reply/learning.h"
#include "text/reply/pattern.h"

namespace pd {
namespace {

constexpr std::string_view kTaggedCalls = R"(
{%- for c in messages[0].tool_calls %}{{ '' if loop.first else '\n' }}<tool_call>
{"name": {{ c.function.name | tojson }}, "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %})";

constexpr std::string_view kPythonCalls = R"(<|tool_call_start|>[
{%- for c in messages[0].tool_calls %}{{ '' if loop.first else ', ' }}{{ c.function.name }}(
  {%- for key, value in (c.function.arguments | items if c.function.arguments is mapping else []) %}
    {{- '' if loop.first else ', ' }}{{ key }}={{ value | tojson }}
  {%- endfor %})
{%- endfor %}]<|tool_call_end|>)";

constexpr std::string_view kListedCalls = R"(<|tool_call|>[
{%- for c in messages[0].tool_calls %}{{ '' if loop.first else ', ' }}{"name": {{ c.function.name | tojson }}, "arguments": {{ c.function.arguments | tojson }}}
{%- endfor %}])";

// Templates that show tools but leave calls to the text, each known by something that it says.
constexpr std::pair<std::string_view, std::string_view> kCallsInText[] = {
    {"<tool_call>", kTaggedCalls},      // SmolLM3
    {"List of tools: ", kPythonCalls},  // LFM2
    {"<|tool_call|>", kListedCalls},    // Granite 3
};

constexpr std::string_view kAboutTools = R"(You can call these tools:
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}

To call one, write its name and its arguments like this, and the result will follow:
<tool_call>
{"name": "the tool's name", "arguments": {"an argument": "its value"}}
</tool_call>)";

ChatTemplate own_template(std::string_view source) {
  return *ChatTemplate::from_sources({.templates = {{"default", std::string(source)}}});
}

OrderedJson saying(const char* role, const char* content) {
  return {{"role", role}, {"content", content}};
}

OrderedJson asks_for(int count) {
  OrderedJson message = saying("assistant", "");
  for (int i = 0; i < count; ++i)
    message["tool_calls"].push_back(
        probe_call(i, OrderedJson::object({{"zulu_key", fmt::format("Value{}", i)}})));
  return message;
}

OrderedJson result_of(int index) {
  return {{"role", "tool"}, {"content", "Result"}, {"tool_call_id", probe_call(index, {})["id"]}};
}

void append_text(OrderedJson& text, const OrderedJson& more, std::string_view between = "\n\n") {
  append(text.get_ref<std::string&>(), more.get_ref<const std::string&>(), between);
}

void shorten_id(OrderedJson& object, const char* key) {
  if (!object.contains(key)) return;
  const std::string id = object[key];
  if (id.size() != 9 || !std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c); }))
    object[key] = fmt::format("{:09x}", std::hash<std::string>()(id)).substr(0, 9);
}

// Each call becomes a turn of its own, with its result after it.
OrderedJson with_single_calls(OrderedJson messages) {
  OrderedJson result = OrderedJson::array();
  for (std::size_t at = 0; at < messages.size();) {
    OrderedJson& message = messages[at++];
    if (!message.contains("tool_calls") || message["tool_calls"].size() < 2) {
      result.push_back(std::move(message));
      continue;
    }
    std::multimap<OrderedJson, std::size_t> answers;  // by id
    for (; at < messages.size() && messages[at]["role"] == "tool"; ++at)
      answers.emplace(messages[at].value("tool_call_id", OrderedJson()), at);
    for (OrderedJson& call : OrderedJson(std::move(message["tool_calls"]))) {
      const auto answer = answers.extract(call.value("id", OrderedJson()));
      message["tool_calls"] = OrderedJson::array({std::move(call)});
      result.push_back(std::exchange(message, saying("assistant", "")));
      if (answer) result.push_back(std::move(messages[answer.mapped()]));
    }
    for (const auto& [id, index] : answers) result.push_back(std::move(messages[index]));
  }
  return result;
}

// What models write that their templates do not.
void add_habits(ReplySyntax& syntax) {
  if (!syntax.calls) return;
  std::vector<Pattern>& openings = syntax.calls->openings;
  const Pattern own = openings.front();
  if (own.empty()) openings.emplace_back("<|python_tag|>");  // Llama 3
  if (own.size() > 1 && own.ends_with('[') && syntax.calls->is_object())
    openings.push_back(own.substr(0, own.size() - 1));
  if (const std::size_t at = own.find("[CALL_ID]\3"); at != own.npos)
    openings.push_back(Pattern(own).erase(at, 10));
  if (!own.starts_with("to=functions.\1<|channel|>")) return;
  // gpt-oss
  for (const std::string_view type : {" <|constrain|>json", " json", " code", ""}) {
    for (const std::string_view channel : {"commentary", "analysis"}) {
      openings.push_back(fmt::format("<|channel|>{} to=functions.\1{}<|message|>", channel, type));
      openings.push_back(fmt::format("to=functions.\1<|channel|>{}{}<|message|>", channel, type));
    }
  }
  syntax.answer_opens.insert(
      syntax.answer_opens.end(),
      {"<|channel|>final <|constrain|>json<|message|>", "<|channel|>commentary<|message|>"});
}

}  // namespace

Dialect::Dialect(ChatTemplate chat_template, std::span<const std::string> ends)
    : template_(std::move(chat_template)) {
  probe_roles();
  probe_calls();
  probe_reasoning();
  ReplySyntax syntax = learn_syntax(
      [&](OrderedJson conversation, bool to_go_on) -> std::optional<std::string> {
        const OrderedJson& last = conversation["messages"].back();
        if (!has_several_calls_ && last.value("tool_calls", OrderedJson()).size() > 1)
          return std::nullopt;
        try {
          return render(std::move(conversation), to_go_on).text();
        } catch (const Error&) {
          return std::nullopt;
        }
      },
      ends);
  if (!template_.mentions(syntax.think_close.substr(0, 8)) && template_.mentions("[THINK]")) {
    syntax.think_open = "[THINK]";
    syntax.think_close = "[/THINK]";
  }
  add_habits(syntax);
  syntax_ = std::make_shared<const ReplySyntax>(std::move(syntax));
}

bool Dialect::shows(OrderedJson messages, std::initializer_list<std::string_view> texts,
                    const OrderedJson* tools) const {
  OrderedJson conversation = {
      {"messages", std::move(messages)}, {"enable_thinking", true}, {"thinking", true}};
  if (tools) conversation["tools"] = *tools;
  try {
    const bool to_go_on = conversation["messages"].back()["role"] != "assistant";
    const std::string prompt = render(std::move(conversation), to_go_on).text();
    return std::ranges::all_of(
        texts, [&](std::string_view text) { return prompt.find(text) != prompt.npos; });
  } catch (const Error&) {
    return false;
  }
}

void Dialect::probe_roles() {
  const OrderedJson system = saying("system", "Rule1"), other = saying("system", "Rule2"),
                    user = saying("user", "Ask1");
  has_system_ = shows({system, user}, {"Rule1"});
  has_second_system_ = shows({system, other, user}, {"Rule1", "Rule2"});
  has_later_system_ =
      shows({system, user, saying("assistant", "Yes."), other, user}, {"Rule1", "Rule2"});
  has_second_user_ = shows({user, saying("user", "Ask2")}, {"Ask2"});
}

void Dialect::probe_calls() {
  const OrderedJson user = saying("user", "Ask1"), tools = probe_tools();
  const std::string name = tools[1]["function"]["name"];
  generic_ = !shows(OrderedJson::array({user}), {name}, &tools);
  const auto shows_call = [&] { return shows({user, asks_for(1)}, {"Value0"}, &tools); };
  if (!generic_ && !shows_call()) {
    has_object_arguments_ = false;
    has_object_arguments_ = !shows_call();
    for (const auto& [sign, source] : kCallsInText) {
      if (has_object_arguments_ && !call_writer_ && template_.mentions(sign))
        call_writer_ = own_template(source);
    }
  }
  has_tool_role_ =
      shows({user, asks_for(1), result_of(0)}, {"Result"}, generic_ ? nullptr : &tools);
  if (generic_) {
    has_own_calls_ = shows({user, asks_for(1)}, {"Value0"});
    call_writer_ = own_template(kTaggedCalls);
  }
  const OrderedJson bare =
      OrderedJson::array({{{"type", "function"}, {"function", {{"name", name}}}}});
  has_bare_tools_ = shows(OrderedJson::array({user}), {name}, &bare);
  has_several_calls_ =
      shows({user, asks_for(2), result_of(0), result_of(1)}, {"Value0", "Value1"}, &tools);
  has_user_after_tool_ =
      shows({user, asks_for(1), result_of(0), saying("user", "Ask2")}, {"Result", "Ask2"}, &tools);
  OrderedJson long_id = {user, asks_for(1), result_of(0)};
  long_id[1]["tool_calls"][0]["id"] = long_id[2]["tool_call_id"] = "call_of_another_length";
  has_any_ids_ = shows(std::move(long_id), {"Result"}, &tools);
}

void Dialect::probe_reasoning() {
  const OrderedJson user = saying("user", "Ask1"), tools = probe_tools();
  const auto shows_thought = [&](OrderedJson message) {
    message["reasoning_content"] = "Thought1";
    return shows({user, std::move(message)}, {"Thought1"}, &tools);
  };
  for (const char* key : {"reasoning_content", "thinking", "reasoning", ""}) {
    reasoning_key_ = key;
    if (*key == '\0' && !template_.mentions("[THINK]")) break;
    if (!shows_thought(saying("assistant", "Yes.")) && !shows_thought(asks_for(1))) continue;
    OrderedJson both = asks_for(1);
    both["content"] = "Yes.";
    has_text_beside_both_ = shows_thought(both) || !shows_thought(asks_for(1));
    return;
  }
  reasoning_key_ = "reasoning_content";
}

MarkedText Dialect::render(OrderedJson conversation, bool add_generation_prompt) const {
  const auto has_calls = [](const OrderedJson& message) { return message.contains("tool_calls"); };
  const bool in_our_format =
      generic_ && call_writer_ &&
      (conversation.contains("tools") ||
       (!has_own_calls_ && std::ranges::any_of(conversation["messages"], has_calls)));
  if (conversation.contains("tools")) reshape_tools(conversation);
  OrderedJson& messages = conversation["messages"];
  if (!has_several_calls_) messages = with_single_calls(std::move(messages));
  for (OrderedJson& message : messages) {
    if (!has_any_ids_) shorten_id(message, "tool_call_id");
    if (message["role"] == "assistant")
      reshape_answer(message, generic_ ? in_our_format : call_writer_.has_value());
  }
  messages = with_roles_it_has(std::move(messages), in_our_format || !has_tool_role_);
  return template_.render(conversation, add_generation_prompt);
}

void Dialect::reshape_tools(OrderedJson& conversation) const {
  if (!generic_) {
    for (OrderedJson& tool : conversation["tools"]) {
      if (has_bare_tools_ || !tool.contains("function")) continue;
      tool["function"].emplace("description", "");
      tool["function"].emplace(
          "parameters", OrderedJson{{"type", "object"}, {"properties", OrderedJson::object()}});
    }
    return;
  }
  static const ChatTemplate about_tools = own_template(kAboutTools);
  const OrderedJson about = about_tools
                                .render({{"messages", OrderedJson::array({saying("user", "")})},
                                         {"tools", std::move(conversation["tools"])}})
                                .text();
  conversation.erase("tools");
  OrderedJson& messages = conversation["messages"];
  if (has_system_ && messages.front()["role"] != "system")
    messages.insert(messages.begin(), saying("system", ""));
  OrderedJson& text = messages.front()["content"];
  append_text(text, has_system_ ? about : std::exchange(text, about));
}

void Dialect::reshape_answer(OrderedJson& message, bool calls_as_text) const {
  const bool has_calls = message.contains("tool_calls");
  if (has_calls && calls_as_text) {
    const std::string calls = call_writer_->render(OrderedJson::array({message})).text();
    append_text(message["content"], calls, calls.starts_with("<|") ? "" : "\n");
    message.erase("tool_calls");
  } else if (has_calls) {
    for (OrderedJson& call : message["tool_calls"]) {
      if (!has_any_ids_) shorten_id(call, "id");
      OrderedJson& arguments = call["function"]["arguments"];
      if (!has_object_arguments_ && !arguments.is_string()) arguments = arguments.dump();
    }
  }
  if (!message.contains("reasoning_content")) return;
  if (has_calls && !has_text_beside_both_)
    append_text(message["reasoning_content"], std::exchange(message["content"], ""));
  if (reasoning_key_ == "reasoning_content") return;
  OrderedJson reasoning = std::move(message["reasoning_content"]);
  message.erase("reasoning_content");
  if (!reasoning_key_.empty()) {
    message[reasoning_key_] = std::move(reasoning);
  } else {
    message["content"] = {{{"type", "thinking"}, {"thinking", std::move(reasoning)}},
                          {{"type", "text"}, {"text", std::move(message["content"])}}};
  }
}

// A message that has no place becomes the user's, or joins the one before it.
OrderedJson Dialect::with_roles_it_has(OrderedJson messages, bool results_as_text) const {
  OrderedJson result = OrderedJson::array();
  bool at_start = true;
  bool last_was_result = false;
  for (OrderedJson& message : messages) {
    const bool is_result = message["role"] == "tool" && results_as_text;
    if (is_result) {
      message = {{"role", "user"},
                 {"content", fmt::format("<tool_response>\n{}\n</tool_response>",
                                         message["content"].get<std::string>())}};
    }
    at_start &= message["role"] == "system";
    if (message["role"] == "system" && !at_start && has_system_ && !has_later_system_)
      message["role"] = "user";
    const OrderedJson before = result.empty() ? OrderedJson() : result.back()["role"];
    const bool joins = message["role"] == "user"
                           ? (before == "user" && (!has_second_user_ || last_was_result)) ||
                                 (before == "tool" && !has_user_after_tool_)
                           : at_start && !result.empty() && has_system_ && !has_second_system_;
    joins ? append_text(result.back()["content"], message["content"], is_result ? "\n" : "\n\n")
          : result.push_back(std::move(message));
    last_was_result = is_result;
  }
  return result;
}

}  // namespace pd

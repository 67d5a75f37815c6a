#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/request.h"
#include "server/responses.h"

namespace pd::server {
namespace {

std::string read_content(const Field& content) {
  if (!content) return "";
  if (!content.json().is_array()) return content.text();
  std::string joined;
  for (const Field& part : content.elements()) {
    const std::string type = part["type"].text();
    if (type != "text" && type != "refusal")
      part["type"].refuse("must be text; this model reads no media");
    joined += (joined.empty() ? "" : "\n") + part[type].text();
  }
  return joined;
}

// Mistral's templates refuse any id but nine letters and digits.
std::string read_call_id(const Field& field, ToolStyle style) {
  std::string id = field.text();
  const bool fits =
      id.size() == 9 && std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c); });
  if (style != ToolStyle::kMistral || fits) return id;
  return fmt::format("{:09x}", std::hash<std::string>()(id)).substr(0, 9);
}

// Templates expect the arguments as an object, and the API carries them as text.
OrderedJson read_call(const Field& call, ToolStyle style) {
  OrderedJson arguments = OrderedJson::object();
  if (const Field given = call["function"]["arguments"]; given && given.json() != OrderedJson("")) {
    arguments = given.json();
    try {
      if (arguments.is_string()) arguments = parse_ordered_json(given.text(), "");
    } catch (const Error&) {
      arguments = given.text();  // a call that was cut short stays as the model wrote it
    }
  }
  OrderedJson read = {
      {"type", "function"},
      {"function", {{"name", call["function"]["name"].text()}, {"arguments", arguments}}}};
  if (call["id"]) read["id"] = read_call_id(call["id"], style);
  return read;
}

OrderedJson read_message(const Field& message, ToolStyle style) {
  std::string role = message["role"].text();
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    message["role"].refuse("must be system, developer, user, assistant or tool");
  }
  refuse_unless(message["function_call"]);
  refuse_unless(message["audio"]);
  OrderedJson read = {{"role", role}, {"content", read_content(message["content"])}};
  for (const char* key : {"name", "reasoning_content"}) {
    if (message[key]) read[key] = message[key].text();
  }
  if (const Field id = message["tool_call_id"]) read["tool_call_id"] = read_call_id(id, style);
  for (const Field& call : message["tool_calls"].elements()) {
    read["tool_calls"].push_back(read_call(call, style));
  }
  return read;
}

struct ToolChoice {
  OrderedJson offered = OrderedJson::array();  // to the template
  std::vector<Field> callable;                 // each a tool's `function`
  bool required = false;
  bool several = true;
};

ToolChoice read_tool_choice(const Field& body, const ServedModel& model) {
  ToolChoice choice = {.several = body["parallel_tool_calls"].flag_or(true)};
  std::vector<Field> functions;
  for (const Field& tool : body["tools"].elements()) {
    if (tool["type"].text() != "function") tool["type"].refuse("must be function");
    const Field name = tool["function"]["name"];
    if (name.text().empty()) name.refuse("must not be empty");
    functions.push_back(tool["function"]);
  }
  const auto named = [&](const Field& reference) {
    const Field name = reference["function"]["name"];
    for (const Field& function : functions) {
      if (function["name"].json() == name.json()) return function;
    }
    name.refuse("is not among the tools");
  };

  const Field field = body["tool_choice"];
  std::string mode = "auto";
  choice.callable = functions;
  if (field && field.json().is_string()) {
    mode = field.text();
  } else if (const Field allowed = field["allowed_tools"]) {
    mode = allowed["mode"].text();
    choice.callable.clear();
    for (const Field& tool : allowed["tools"].elements()) choice.callable.push_back(named(tool));
  } else if (field) {
    mode = "required";
    choice.callable = {named(field)};
    choice.several = false;
  }
  if (mode == "none") return {};
  if (mode != "auto" && mode != "required")
    field.refuse("must be none, auto, required or a function");
  choice.required = mode == "required";
  if (choice.required && choice.callable.empty())
    field.refuse("asks for a call, but there are no tools");
  if (functions.empty()) return choice;
  if (model.tool_style == ToolStyle::kNone) {
    body["tools"].refuse(
        "cannot be used: the model's chat template has no tool calls in the Qwen, Llama 3 or "
        "Mistral style; start the server with --chat-template");
  }
  choice.offered = body["tools"].json();
  return choice;
}

// None if the model may write what it likes. A tool's schema is enforced if the call is forced or
// the tool is strict.
std::optional<Grammar> tool_grammar(const ToolChoice& choice, ToolStyle style,
                                    const std::optional<Grammar>& otherwise) {
  if (choice.callable.empty()) return otherwise;
  OrderedJson tools = OrderedJson::array();
  bool any_strict = false;
  for (const Field& field : choice.callable) {
    OrderedJson function = field.json();
    const bool strict = field["strict"].flag_or(false);
    any_strict |= strict;
    if (!strict && !choice.required) function["parameters"] = {{"type", "object"}};
    tools.push_back({{"type", "function"}, {"function", function}});
  }
  if (choice.required) return Grammar::tool_calls(style, tools, choice.several);
  if (otherwise)
    return Grammar::either(*otherwise, Grammar::tool_calls(style, tools, choice.several));
  if (!any_strict && choice.several && tools.size() == choice.offered.size()) return std::nullopt;
  return Grammar::text_or_tool_calls(style, tools, choice.several);
}

std::string render(const Field& body, const ToolChoice& choice, const ServedModel& model) {
  const Field variables = body["chat_template_kwargs"];
  OrderedJson conversation = variables ? variables.object() : OrderedJson::object();
  if (const Field effort = body["reasoning_effort"]) {
    conversation.emplace("reasoning_effort", effort.text());
    conversation.emplace("enable_thinking", effort.text() != "none" && effort.text() != "minimal");
  }
  conversation.erase("tools");
  if (!choice.offered.empty()) conversation["tools"] = choice.offered;
  OrderedJson messages = OrderedJson::array();
  for (const Field& message : body["messages"].elements()) {
    messages.push_back(read_message(message, model.tool_style));
  }
  if (messages.empty()) body["messages"].refuse("must hold at least one message");
  conversation["messages"] = std::move(messages);
  return model.chat_template().render(conversation);
}

// As when a template turns thinking off by writing an empty thought.
bool closes_thinking(std::string_view prompt) {
  return prompt.substr(0, prompt.find_last_not_of(" \n") + 1).ends_with(kThinkClose);
}

}  // namespace

std::string render_chat(const Field& body, const ServedModel& model) {
  return render(body, read_tool_choice(body, model), model);
}

CompletionRequest read_chat_request(const Field& body, const ServedModel& model) {
  for (const char* name :
       {"audio", "function_call", "functions", "prediction", "web_search_options"}) {
    refuse_unless(body[name]);
  }
  refuse_unless(body["modalities"], R"(["text"])");
  refuse_unless(body["store"], "false");
  refuse_unless(body["verbosity"], R"("medium")");

  const ToolChoice choice = read_tool_choice(body, model);
  const std::string prompt = render(body, choice, model);
  CompletionRequest request = {.prompts = {model.tokenizer.encode(prompt, false)}};
  ReplyFormat& format = request.chat.emplace();
  format.starts_thinking = opens_thinking(prompt);
  if (!choice.callable.empty()) format.tools = model.tool_style;
  for (const Field& function : choice.callable)
    format.tool_names.push_back(function["name"].text());

  const int top = body["top_logprobs"].integer_or(0, 0, kMaxTopLogprobs);
  if (body["logprobs"].flag_or(false)) {
    request.top_logprobs = top;
  } else if (top > 0) {
    body["top_logprobs"].refuse("needs logprobs to be true");
  }
  read_shared_fields(body, model, request);

  try {
    request.grammar = tool_grammar(choice, model.tool_style, request.grammar);
  } catch (const UsageError& error) {
    body["tools"].refuse(fmt::format("cannot be enforced: {}", error.what()));
  }
  if (request.grammar && (format.starts_thinking || (model.thinks && !closes_thinking(prompt)))) {
    request.grammar = request.grammar->after_thinking(format.starts_thinking);
  }
  return request;
}

}  // namespace pd::server

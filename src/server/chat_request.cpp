#include "base/utf8.h"
#include "server/chat_fields.h"
#include "server/constraint_fields.h"
#include "server/refused_fields.h"
#include "server/request.h"

namespace pd::server {
namespace {

std::string read_content(const Field& content) {
  if (!content) return "";
  if (!content.json().is_array()) return content.text();
  std::string joined;
  for (const Field& part : content.elements(kMaxParts)) {
    const std::string type = part["type"].text();
    if (type != "text" && type != "refusal")
      part["type"].refuse("must be text; this model reads no media");
    append(joined, part[type].text(), "\n");
  }
  return joined;
}

ToolCall read_call(const Field& field, ValueBudget& budget) {
  ToolCall call = {.name = field["function"]["name"].text(kMaxNameBytes),
                   .arguments = read_arguments(field["function"]["arguments"], budget)};
  if (field["id"]) call.id = field["id"].text(kMaxIdBytes);
  return call;
}

Turn read_turn(const Field& message, ValueBudget& budget) {
  Turn turn = {.role = message["role"].text()};
  if (turn.role == "developer") turn.role = "system";
  if (turn.role != "system" && turn.role != "user" && turn.role != "assistant" &&
      turn.role != "tool") {
    message["role"].refuse("must be system, developer, user, assistant or tool");
  }
  for (const char* name : {"audio", "function_call", "images"})
    refuse_unless(message[name], "[[]]");
  turn.content = read_content(message["content"] ? message["content"] : message["refusal"]);
  if (message["name"]) turn.name = message["name"].text(kMaxNameBytes);
  // vLLM, and its router, have the shorter name.
  for (const char* name : {"reasoning", "reasoning_content"}) {
    if (message[name]) turn.reasoning = message[name].text();
  }
  if (const Field id = message["tool_call_id"]) turn.call_id = id.text(kMaxIdBytes);
  for (const Field& call : message["tool_calls"].elements(kMaxParts)) {
    turn.calls.push_back(read_call(call, budget));
  }
  // A misspelt key must not pass for an empty message. Routers drop an assistant's null content.
  const OrderedJson& keys = message.object();
  const bool may_be_null = turn.role == "assistant" || turn.role == "tool";
  const bool may_be_absent =
      turn.role == "assistant" &&
      (keys.contains("tool_calls") || turn.reasoning || message["refusal"] || keys.size() == 1);
  if (!message["content"] && !(keys.contains("content") ? may_be_null : may_be_absent)) {
    message["content"].refuse("is required");
  }
  return turn;
}

// As OpenAI's strict mode wants it. Holding a call to such a schema takes no argument from it.
bool is_closed(const OrderedJson& schema) {
  return schema.is_object() && schema.value("additionalProperties", OrderedJson()) == false &&
         schema.value("required", OrderedJson()).size() ==
             schema.value("properties", OrderedJson()).size();
}

Tool read_tool(const Field& field, bool from_router) {
  if (field["type"].text() != "function") field["type"].refuse("must be function");
  const Field function = field["function"];
  Tool tool = {function["name"].text(kMaxNameBytes), field.json()};
  if (tool.name.empty()) function["name"].refuse("must not be empty");
  if (function["strict"].flag_or(false)) tool.strict = Tool::Strict::kYes;
  if (from_router && !function["strict"] && function["parameters"] &&
      is_closed(function["parameters"].json())) {
    tool.strict = Tool::Strict::kIfPossible;
  }
  return tool;
}

void read_tools(const Field& body, Chat& chat, ValueBudget& budget) {
  // vllm-router adds these two fields to every request, and takes `strict` out of its tools.
  const bool from_router = body["separate_reasoning"] && body["stream_reasoning"];
  for (const Field& tool : body["tools"].elements(kMaxTools)) {
    budget.spend(tool.json(), body["tools"]);
    chat.tools.push_back(read_tool(tool, from_router));
  }

  chat.several_calls = body["parallel_tool_calls"].flag_or(true);
  const Field choice = body["tool_choice"];
  std::string mode = "auto";
  if (choice && choice.json().is_string()) {
    mode = choice.text();
  } else if (const Field allowed = choice["allowed_tools"]) {
    mode = allowed["mode"].text();
    std::vector<Field> names = allowed["tools"].elements(kMaxTools);
    for (Field& name : names) name = name["function"]["name"];
    allow_only(chat, names);
  } else if (choice) {
    mode = "required";
    allow_only(chat, std::array{choice["function"]["name"]});
    chat.several_calls = false;
  }
  if (mode == "none") return chat.tools.clear();
  if (mode != "auto" && mode != "required")
    choice.refuse("must be none, auto, required or a function");
  if (mode == "required") require_call(chat, choice);
}

OrderedJson read_variables(const Field& body, ValueBudget& budget) {
  OrderedJson variables = read_template_kwargs(body, budget);
  for (const char* name : {"add_generation_prompt", "enable_thinking"}) {
    if (body[name]) variables.emplace(name, body[name].flag_or(false));
  }
  if (body["continue_final_message"].flag_or(false) ||
      body["chat_template_kwargs"]["continue_final_message"].flag_or(false)) {
    variables["continue_final_message"] = true;
  }
  if (const Field effort = body["reasoning_effort"])
    set_effort(variables, effort.text(kMaxNameBytes));
  return variables;
}

}  // namespace

Chat read_chat(const Field& body, const ServedModel& model) {
  require_chat_template(model);
  refuse_unless(body["add_special_tokens"], "[false]");
  ValueBudget budget;
  Chat chat = {.variables = read_variables(body, budget)};
  read_tools(body, chat, budget);
  for (const Field& message : body["messages"].elements(kMaxMessages)) {
    chat.turns.push_back(read_turn(message, budget));
  }
  if (chat.turns.empty()) body["messages"].refuse("must hold at least one message");
  return chat;
}

CompletionRequest read_chat_request(const Field& body, const ServedModel& model) {
  CompletionRequest request = {.is_chat = true};
  refuse_unless(body["echo"], "[false]");
  const int top = body["top_logprobs"].integer_or(0, 0, kMaxTopLogprobs);
  if (body["logprobs"].flag_or(false)) {
    request.top_logprobs = top;
  } else if (top > 0) {
    body["top_logprobs"].refuse("needs logprobs to be true");
  }
  read_shared_fields(body, model, request);
  Chat chat = read_chat(body, model);
  chat.constraint = read_constraint(body);
  request.prompts.push_back(blaming("messages", [&] { return model.responder->prompt(chat); }));
  return request;
}

}  // namespace pd::server

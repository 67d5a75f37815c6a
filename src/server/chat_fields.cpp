#include "server/chat_fields.h"

#include <map>

#include "server/api_error.h"
#include "server/refused_fields.h"

namespace pd::server {

void require_chat_template(const ServedModel& model) {
  if (!model.responder->prompter().has_chat_template()) {
    throw ApiError(400,
                   "the model has no chat template; use /v1/completions, or start the server with "
                   "--chat-template");
  }
}

OrderedJson read_template_kwargs(const Field& body, ValueBudget& budget) {
  const Field given = body["chat_template_kwargs"];
  if (!given) return OrderedJson::object();
  budget.spend(given.object(), given);
  for (const char* name : {"messages", "tools"}) refuse_unless(given[name], "[[]]");
  return given.object();
}

void set_effort(OrderedJson& variables, const std::string& effort) {
  variables.emplace("reasoning_effort", effort);
  variables.emplace("enable_thinking", effort != "none" && effort != "minimal");
}

OrderedJson read_arguments(const Field& given, ValueBudget& budget) {
  if (!given || given.json() == OrderedJson("")) return OrderedJson::object();
  OrderedJson arguments;
  try {
    arguments = given.json().is_string() ? parse_ordered_json(given.text(), "") : given.json();
  } catch (const Error&) {
    arguments = given.text();  // a call that was cut short stays as the model wrote it
  }
  budget.spend(arguments, given);
  return arguments;
}

Tool read_flat_tool(const Field& tool, const Field& schema, ValueBudget& budget) {
  budget.spend(tool.json(), tool);
  const std::string name = tool["name"].text(kMaxNameBytes);
  if (name.empty()) tool["name"].refuse("must not be empty");
  OrderedJson function = {{"name", name}};
  if (tool["description"]) function["description"] = tool["description"].text();
  if (schema) function["parameters"] = schema.object();
  return {.name = name,
          .definition = {{"type", "function"}, {"function", std::move(function)}},
          .strict = tool["strict"].flag_or(false) ? Tool::Strict::kYes : Tool::Strict::kNo};
}

void allow_only(Chat& chat, std::span<const Field> names) {
  std::map<std::string_view, Tool*> tools;
  for (Tool& tool : chat.tools) {
    tool.callable = false;
    tools.emplace(tool.name, &tool);
  }
  for (const Field& name : names) {
    const auto found = tools.find(name.text());
    if (found == tools.end()) name.refuse("is not among the tools");
    found->second->callable = true;
  }
}

void require_call(Chat& chat, const Field& choice) {
  if (std::ranges::none_of(chat.tools, &Tool::callable))
    choice.refuse("asks for a call, but there are no tools");
  chat.must_call = true;
}

}  // namespace pd::server

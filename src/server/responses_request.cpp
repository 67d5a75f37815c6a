#include <array>

#include "base/utf8.h"
#include "server/chat_fields.h"
#include "server/constraint_fields.h"
#include "server/http.h"
#include "server/refused_fields.h"
#include "server/responses_api.h"

namespace pd::server {
namespace {

std::string full_name(const Field& space, const std::string& name) {
  std::string full = space ? space.text(kMaxNameBytes) : "";
  append(full, name, full.ends_with("__") ? "" : "__");
  return full;
}

std::string read_parts(const Field& content) {
  if (content && !content.json().is_array()) return content.text();
  std::string joined;
  for (const Field& part : content.elements(kMaxParts)) {
    const std::string type = part["type"].text();
    if (!type.ends_with("text") && type != "refusal")
      part["type"].refuse("must be a kind of text; this model reads no media");
    append(joined, part[type == "refusal" ? "refusal" : "text"].text(), "\n");
  }
  return joined;
}

// Turns items into turns, and keeps them as text for the store.
class ItemReader {
 public:
  ItemReader(Chat& chat, ResponseStore& store, ValueBudget& budget)
      : chat_(chat), store_(store), budget_(budget) {}

  void read(const Field& item) {
    const std::string type = item["type"]   ? item["type"].text()
                             : item["role"] ? "message"
                                            : "item_reference";
    if (type == "item_reference") return read_reference(item["id"]);
    append(kept_, json_text(item.json()), ",");
    if (type == "message") {
      read_message(item);
    } else if (type == "reasoning") {
      std::string text = read_parts(item["content"]);
      if (text.empty()) text = read_parts(item["summary"]);
      if (!text.empty()) chat_.turns.push_back({.role = "assistant", .reasoning = std::move(text)});
    } else if (type == "function_call" || type == "custom_tool_call") {
      answer().calls.push_back({item["call_id"].text(kMaxIdBytes),
                                full_name(item["namespace"], item["name"].text(kMaxNameBytes)),
                                type == "function_call"
                                    ? read_arguments(item["arguments"], budget_)
                                    : OrderedJson{{"input", item["input"].text()}}});
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      chat_.turns.push_back({.role = "tool",
                             .content = read_parts(item["output"]),
                             .call_id = item["call_id"].text(kMaxIdBytes)});
    } else {
      item["type"].refuse(
          "must be a message, reasoning, or a call of a function or custom tool, or its output");
    }
    if (kept_.size() > kMaxKeptBytes || chat_.turns.size() > kMaxMessages) {
      item.refuse(fmt::format("takes the conversation past {} MiB or {} messages",
                              kMaxKeptBytes >> 20, kMaxMessages));
    }
  }

  void read_earlier(const Field& id) {
    const auto stored = store_.find(id.text());
    if (!stored) {
      throw ApiError(400,
                     "previous_response_id is not stored here, or no longer; send the whole "
                     "conversation as input",
                     "previous_response_id", "previous_response_not_found");
    }
    const OrderedJson items = parse_ordered_json(stored->items, "the stored conversation");
    for (const Field& item : Field(items).elements(SIZE_MAX)) read(item);
  }

  std::string kept() const { return "[" + kept_ + "]"; }

 private:
  static constexpr std::size_t kMaxKeptBytes = 2 * kMaxBodyBytes;

  Turn& answer() {
    if (chat_.turns.empty() || chat_.turns.back().role != "assistant")
      chat_.turns.push_back({"assistant"});
    return chat_.turns.back();
  }

  void read_message(const Field& item) {
    const std::string role = item["role"].text();
    if (!item["content"]) item["content"].refuse("is required");
    if (role == "assistant") return append(answer().content, read_parts(item["content"]), "\n");
    if (role != "user" && role != "system" && role != "developer")
      item["role"].refuse("must be system, developer, user or assistant");
    chat_.turns.push_back({role == "user" ? role : "system", read_parts(item["content"])});
  }

  void read_reference(const Field& field) {
    const std::string id = field.text(kMaxIdBytes);
    const std::string response = "resp_" + id.substr(id.find('_') + 1, kResponseIdLength);
    const auto [output, fresh] = outputs_.try_emplace(response);
    if (const auto stored = fresh ? store_.find(response) : nullptr) {
      output->second = parse_ordered_json(stored->response, "the stored response")["output"];
    }
    for (const OrderedJson& item : output->second) {
      if (item["id"] == id) return read(Field(item));
    }
    field.refuse("is not stored here, or no longer; send the item itself");
  }

  Chat& chat_;
  ResponseStore& store_;
  ValueBudget& budget_;
  std::string kept_;
  std::map<std::string, OrderedJson> outputs_;  // of the responses that items refer to
};

void add_tool(const Field& field, const Field& space, Chat& chat, ResponseContext& context,
              ValueBudget& budget) {
  const std::string type = field["type"].text();
  if (type != "function" && type != "custom")
    field["type"].refuse(
        "must be function, custom or namespace; this server has no tools of its own");
  Tool& tool = chat.tools.emplace_back(read_flat_tool(field, field["parameters"], budget));
  OrderedJson& function = tool.definition["function"];
  const ToolOrigin origin = {tool.name, space ? space.text() : "", type == "custom"};
  function["name"] = tool.name = full_name(space, tool.name);
  context.tools.emplace(tool.name, origin);
  if (!origin.is_custom) return;
  std::string about = "The tool's whole input, as plain text.";
  if (const Field grammar = field["format"]["definition"]) {
    about += fmt::format(" It must follow this {} grammar:\n{}", field["format"]["syntax"].text(),
                         grammar.text());
  }
  function["parameters"] = {
      {"type", "object"},
      {"properties", {{"input", {{"type", "string"}, {"description", about}}}}},
      {"required", {"input"}}};
  tool.strict = Tool::Strict::kYes;
}

// Returns whether a web search was offered. Codex offers one by default, and no model has to take
// it.
bool read_response_tools(const Field& body, Chat& chat, ResponseContext& context,
                         ValueBudget& budget) {
  bool has_search = false;
  for (const Field& tool : body["tools"].elements(kMaxTools)) {
    const std::string type = tool["type"].text();
    if (type.starts_with("web_search")) {
      has_search = true;
    } else if (type == "namespace") {
      for (const Field& inner : tool["tools"].elements(kMaxTools))
        add_tool(inner, tool["name"], chat, context, budget);
    } else {
      add_tool(tool, tool["namespace"], chat, context, budget);
    }
  }
  if (chat.tools.size() > kMaxTools)
    body["tools"].refuse(fmt::format("may hold {} items at most", kMaxTools));
  return has_search;
}

void read_tool_choice(const Field& body, Chat& chat) {
  chat.several_calls = body["parallel_tool_calls"].flag_or(true);
  const Field choice = body["tool_choice"];
  std::string mode = !choice                     ? "auto"
                     : choice.json().is_string() ? choice.text()
                                                 : choice["type"].text();
  if (mode == "allowed_tools") {
    mode = choice["mode"].text();
    std::vector<Field> names = choice["tools"].elements(kMaxTools);
    for (Field& name : names) name = name["name"];
    allow_only(chat, names);
  } else if (mode == "function" || mode == "custom") {
    mode = "required";
    allow_only(chat, std::array{choice["name"]});
    chat.several_calls = false;
  }
  if (mode == "none") return chat.tools.clear();
  if (mode != "auto" && mode != "required")
    choice.refuse("must be none, auto, required, or name functions or custom tools");
  if (mode == "required") require_call(chat, choice);
}

void refuse_the_rest(const Field& body) {
  refuse_unless(body["background"], "[false]");
  refuse_unless(body["conversation"]);
  refuse_unless(body["prompt"]);
  refuse_unless(body["top_logprobs"], "[0]");
  refuse_unless(body["truncation"], R"(["disabled"])");
  for (const Field& extra : body["include"].elements(kMaxParts)) {
    if (extra.text() == "message.output_text.logprobs") refuse_unless(extra);
  }
}

OrderedJson echo_of(const Field& body) {
  OrderedJson fields = OrderedJson::parse(
      R"({"instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
      "previous_response_id": null, "reasoning": null, "store": true, "temperature": null, "text": {"format": {"type": "text"}},
      "tool_choice": "auto", "tools": [], "top_p": null, "truncation": "disabled"})");
  for (const auto& field : fields.items()) {
    if (body[field.key()]) field.value() = body[field.key()].json();
  }
  return fields;
}

}  // namespace

CompletionRequest read_responses_request(const Field& body, const ServedModel& model,
                                         ResponseStore& store, ResponseContext& context) {
  require_chat_template(model);
  refuse_the_rest(body);
  CompletionRequest request = {.is_chat = true, .stream = body["stream"].flag_or(false)};
  request.settings.options.max_tokens = body["max_output_tokens"].integer_or(INT_MAX, 1, INT_MAX);
  read_sampling(body, model, request.settings.options);
  request.settings.cache_salt = read_cache_salt(body);

  ValueBudget budget;
  Chat chat = {.variables = read_template_kwargs(body, budget)};
  if (const Field effort = body["reasoning"]["effort"])
    set_effort(chat.variables, effort.text(kMaxNameBytes));
  if (const Field format = body["text"]["format"]) chat.constraint = read_response_format(format);
  const bool has_search = read_response_tools(body, chat, context, budget);
  read_tool_choice(body, chat);

  if (const Field instructions = body["instructions"]; instructions && !instructions.text().empty())
    chat.turns.push_back({"system", instructions.text()});
  ItemReader items(chat, store, budget);
  if (const Field id = body["previous_response_id"]) items.read_earlier(id);
  if (const Field input = body["input"]; input && input.json().is_string()) {
    items.read(Field(OrderedJson{{"role", "user"}, {"content", input.json()}}));
  } else {
    for (const Field& item : input.elements(kMaxMessages)) items.read(item);
  }
  if (chat.turns.empty()) body["input"].refuse("must hold at least one message");

  Prompt& prompt =
      request.prompts.emplace_back(blaming("input", [&] { return model.responder->prompt(chat); }));
  if (has_search)
    prompt.notes.emplace_back(
        "this server cannot search the web, so the model was not offered that tool");
  context.echoed = echo_of(body);
  if (body["store"].flag_or(true)) context.items = items.kept();
  return request;
}

}  // namespace pd::server

#include <array>

#include "base/utf8.h"
#include "server/chat_fields.h"
#include "server/constraint_fields.h"
#include "server/messages_api.h"
#include "server/refused_fields.h"
#include "server/tokens.h"

namespace pd::server {
namespace {

// Claude Code's first system block. It changes with each request, so no prefix could be reused.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

std::string text_of_block(const Field& block) {
  const std::string type = block["type"].text();
  if (type == "text") return block["text"].text();
  if (type == "tool_reference") return block["tool_name"].text();
  if (type != "document" || block["source"]["type"].text() != "text")
    block["type"].refuse("must be text; this model reads no media");
  std::string text;
  for (const Field& part : {block["title"], block["context"], block["source"]["data"]}) {
    if (part) append(text, part.text(), "\n");
  }
  return text;
}

std::string read_text(const Field& content, bool is_system = false) {
  if (content && !content.json().is_array()) return content.text();
  std::string joined;
  for (const Field& block : content.elements(kMaxParts)) {
    const std::string text = text_of_block(block);
    if (!is_system || !text.starts_with(kBillingHeader)) append(joined, text, "\n");
  }
  return joined;
}

// Messages of one role in a row are one turn.
Turn& turn_of(Chat& chat, const std::string& role) {
  if (chat.turns.empty() || chat.turns.back().role != role) chat.turns.push_back({role});
  return chat.turns.back();
}

Turn read_result(const Field& block) {
  Turn turn = {.role = "tool",
               .content = read_text(block["content"]),
               .call_id = block["tool_use_id"].text(kMaxIdBytes)};
  // No template has a place for the flag.
  if (block["is_error"].flag_or(false) &&
      lower_case(turn.content).find("error") == std::string::npos)
    turn.content.insert(0, "Error: ");
  return turn;
}

void read_message(const Field& message, Chat& chat, ValueBudget& budget) {
  const std::string role = message["role"].text();
  if (role != "user" && role != "assistant" && role != "system")
    message["role"].refuse("must be user, assistant or system");
  const Field content = message["content"];
  if (!content.json().is_array()) return append(turn_of(chat, role).content, content.text(), "\n");
  for (const Field& block : content.elements(kMaxParts)) {
    const std::string type = block["type"].text();
    if (role == "user" && type == "tool_result") {
      chat.turns.push_back(read_result(block));
    } else if (role == "assistant" && type == "tool_use") {
      turn_of(chat, role)
          .calls.push_back({block["id"].text(kMaxIdBytes), block["name"].text(kMaxNameBytes),
                            read_arguments(block["input"], budget)});
    } else if (role == "assistant" && type == "thinking") {
      std::optional<std::string>& reasoning = turn_of(chat, role).reasoning;
      append(reasoning ? *reasoning : reasoning.emplace(), block["thinking"].text(), "\n");
    } else if (type != "redacted_thinking") {  // which only Anthropic can read
      append(turn_of(chat, role).content, text_of_block(block), "\n");
    }
  }
}

void read_message_tools(const Field& body, Chat& chat, ValueBudget& budget) {
  for (const Field& tool : body["tools"].elements(kMaxTools)) {
    if (tool["type"] && tool["type"].text() != "custom")
      tool["type"].refuse("must be custom; this server has no tools of its own");
    chat.tools.push_back(read_flat_tool(tool, tool["input_schema"], budget));
  }
  const Field choice = body["tool_choice"];
  const std::string mode = choice ? choice["type"].text() : "auto";
  chat.several_calls = mode != "tool" && !choice["disable_parallel_tool_use"].flag_or(false);
  if (mode == "none") return chat.tools.clear();
  if (mode == "auto") return;
  if (mode != "any" && mode != "tool") choice["type"].refuse("must be auto, any, tool or none");
  if (mode == "tool") allow_only(chat, std::array{choice["name"]});
  require_call(chat, choice);
}

Chat read_messages(const Field& body, const ServedModel& model) {
  require_chat_template(model);
  for (const char* name : {"container", "mcp_servers"}) refuse_unless(body[name], "[[]]");
  ValueBudget budget;
  Chat chat = {.variables = read_template_kwargs(body, budget)};
  if (const Field thinking = body["thinking"])
    chat.variables.emplace("enable_thinking", thinking["type"].text() != "disabled");
  if (const Field effort = body["output_config"]["effort"]) {
    const std::string level = effort.text(kMaxNameBytes);
    chat.variables.emplace("reasoning_effort",
                           level == "low" || level == "medium" ? level : "high");
  }
  read_message_tools(body, chat, budget);

  if (std::string system = read_text(body["system"], true); !system.empty())
    chat.turns.push_back({"system", std::move(system)});
  const std::size_t before = chat.turns.size();
  for (const Field& message : body["messages"].elements(kMaxMessages))
    read_message(message, chat, budget);
  if (chat.turns.size() == before) body["messages"].refuse("must hold at least one message");
  // A last message of the assistant's is the start of its answer.
  if (const Turn& last = chat.turns.back(); last.role == "assistant" && last.calls.empty()) {
    if (last.content.empty()) {
      chat.turns.pop_back();
    } else {
      chat.variables["continue_final_message"] = true;
    }
  }
  return chat;
}

}  // namespace

CompletionRequest read_messages_request(const Field& body, const ServedModel& model) {
  CompletionRequest request = {.is_chat = true, .stream = body["stream"].flag_or(false)};
  GenerateOptions& options = request.settings.options;
  options.max_tokens = body["max_tokens"].integer(0, INT_MAX);
  request.settings.ends_with_prompt = options.max_tokens == 0;
  read_sampling(body, model, options);
  options.stop = read_stops(body["stop_sequences"]);
  request.settings.cache_salt = read_cache_salt(body);

  Chat chat = read_messages(body, model);
  for (const Field& format : {body["output_format"], body["output_config"]["format"]}) {
    if (format) chat.constraint = read_response_format(format);
  }
  request.prompts.push_back(blaming("messages", [&] { return model.responder->prompt(chat); }));
  return request;
}

OrderedJson count_message_tokens(const Field& body, const ServedModel& model) {
  const Prompter& prompter = model.responder->prompter();
  const Encoded encoded =
      prompter.encode_chat(prompter.render(read_messages(body, model)), kMaxCountedTokens);
  if (encoded.over_limit)
    body["messages"].refuse(fmt::format("may hold {} tokens at most", kMaxCountedTokens));
  return {{"input_tokens", encoded.ids.size()}};
}

}  // namespace pd::server

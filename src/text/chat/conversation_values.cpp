#include "text/chat/conversation_values.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/utf8.h"
#include "text/chat/jinja/strings.h"

namespace pd {
namespace {

using jinja::Value;

// Its space shows whether the template trims a message.
constexpr std::string_view kContinuationTag = "PD_THE_MESSAGE_GOES_ON_HERE ";

Value text_value(const std::string& text, Origin origin) {
  if (valid_utf8_prefix(text) < text.size()) fail("it is not valid UTF-8");
  return Value::string({text, origin});
}

Value to_value(const OrderedJson& json, Origin origin, int depth = 0) {
  const jinja::DepthGuard guard(depth, kMaxJsonDepth + 1, "its nesting");
  if (json.is_string()) return text_value(json.get_ref<const std::string&>(), origin);
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_number_unsigned() && json.get<std::uint64_t>() > INT64_MAX) {
    return Value::literal(std::to_string(json.get<std::uint64_t>()), jinja::Kind::kBigInteger);
  }
  if (json.is_number()) return Value::integer(json.get<std::int64_t>());
  if (!json.is_structured()) return Value::none();
  jinja::Values keys;
  jinja::Values values;
  for (const auto& item : json.items()) {
    if (json.is_object()) keys.push_back(text_value(item.key(), Origin::kInput));
    values.push_back(to_value(item.value(), origin, depth));
  }
  return json.is_array() ? Value::sequence(std::move(values))
                         : Value::dict(std::move(keys), std::move(values));
}

// Some templates make a control token of the role, as in '<|' + role + '|>'.
Origin origin_in_message(const std::string& role, std::string_view key) {
  const auto in_word = [](char c) { return (c >= 'a' && c <= 'z') || c == '_'; };
  if (key == "role" && std::ranges::all_of(role, in_word)) return Origin::kTemplate;
  const bool written =
      key == "content" || key == "reasoning_content" || key == "reasoning" || key == "thinking";
  return role == "assistant" && written ? Origin::kAssistant : Origin::kInput;
}

Value message_value(const OrderedJson& message) {
  const std::string& role = message["role"].get_ref<const std::string&>();
  jinja::Values keys;
  jinja::Values values;
  for (const auto& item : message.items()) {
    keys.push_back(text_value(item.key(), Origin::kInput));
    values.push_back(to_value(item.value(), origin_in_message(role, item.key()), 2));
  }
  return Value::dict(std::move(keys), std::move(values));
}

OrderedJson with_continuation_tag(OrderedJson message) {
  OrderedJson* text = &message["content"];
  if (text->is_array() && !text->empty() && text->back().is_object()) text = &text->back()["text"];
  if (!text->is_string()) fail("the last message has no text to continue");
  text->get_ref<std::string&>() += kContinuationTag;
  return message;
}

Value messages_value(const OrderedJson& messages, bool continues) {
  jinja::Values values;
  for (const OrderedJson& message : messages) {
    const bool open = continues && &message == &messages.back();
    values.push_back(open ? message_value(with_continuation_tag(message)) : message_value(message));
  }
  return Value::sequence(std::move(values));
}

bool has(const OrderedJson& object, const char* key) {
  return object.contains(key) && !object[key].is_null();
}

bool is_set(const OrderedJson& object, const char* key) {
  return has(object, key) && to_value(object[key], Origin::kInput).is_true();
}

void check_objects(const OrderedJson& list, std::string_view name) {
  if (!list.is_array()) fail("'{}' must be an array", name);
  for (std::size_t at = 0; at < list.size(); ++at) {
    if (!list[at].is_object()) fail("{}[{}] must be an object", name, at);
  }
}

void check_conversation(const OrderedJson& conversation) {
  if (!conversation.is_array() && !conversation.contains("messages")) {
    fail("it must be an array of messages, or an object with 'messages'");
  }
  const OrderedJson& messages = conversation.is_array() ? conversation : conversation["messages"];
  check_objects(messages, "messages");
  if (messages.empty()) fail("it must have at least one message");
  for (std::size_t at = 0; at < messages.size(); ++at) {
    if (!has(messages[at], "role") || !messages[at]["role"].is_string()) {
      fail("messages[{}] must have a 'role' that is a string", at);
    }
  }
  for (const char* key : {"tools", "documents"}) {
    if (has(conversation, key)) check_objects(conversation[key], key);
  }
  if (is_set(conversation, "continue_final_message") &&
      is_set(conversation, "add_generation_prompt")) {
    fail("'continue_final_message' and 'add_generation_prompt' cannot both be set");
  }
}

}  // namespace

ConversationValues::ConversationValues(const OrderedJson& conversation) {
  try {
    check_conversation(conversation);
    if (conversation.is_array()) {
      variables.emplace_back("messages", messages_value(conversation, false));
      return;
    }
    has_tools = has(conversation, "tools");
    continues = is_set(conversation, "continue_final_message");
    for (const auto& [key, value] : conversation.items()) {
      variables.emplace_back(key, key == "messages" ? messages_value(value, continues)
                                                    : to_value(value, Origin::kInput));
    }
  } catch (const Error& error) {
    fail("cannot use the conversation: {}", error.what());
  }
}

MarkedText up_to_continuation(const MarkedText& prompt) {
  const std::string_view text = prompt.text();
  const std::size_t at = text.rfind(jinja::trim_right(kContinuationTag));
  if (at == text.npos) fail("the chat template leaves the last message out, so it cannot go on");
  const bool trimmed = !text.substr(at).starts_with(kContinuationTag);
  return prompt.part(trimmed ? jinja::trim_right(text.substr(0, at)) : text.substr(0, at));
}

}  // namespace pd

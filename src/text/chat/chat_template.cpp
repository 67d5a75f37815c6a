#include "text/chat/chat_template.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/utf8.h"
#include "text/chat/jinja/globals.h"
#include "text/chat/jinja/interpreter.h"
#include "text/chat/jinja/parser.h"

namespace pd {
namespace {

namespace fs = std::filesystem;
using jinja::Value;

constexpr std::string_view kRemedy = "pass a working template with --chat-template";

// A template may put anything into its messages.
std::string one_line(std::string_view message) {
  constexpr std::size_t kMaxBytes = 400;
  std::string line(message.substr(0, valid_utf8_prefix(message.substr(0, kMaxBytes))));
  for (char& byte : line) {
    if (static_cast<unsigned char>(byte) < ' ') byte = ' ';
  }
  return line.size() < message.size() ? line + "..." : line;
}

struct Template {
  std::string origin;  // the file
  jinja::Node root;
  std::string fault;  // why it did not parse, or empty

  Template(std::string_view source, const fs::path& file) : origin(file.string()) {
    try {
      if (valid_utf8_prefix(source) < source.size()) fail("it is not valid UTF-8");
      root = jinja::parse(source);
    } catch (const Error& error) {
      fault = error.what();
    }
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    fail("the chat template in {} fails: {}; {}", origin, one_line(cause), kRemedy);
  }
};

using Templates = std::map<std::string, Template>;

// True for a broken link too, so that reading it fails aloud.
bool present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Json read_if_present(const fs::path& path) {
  return present(path) ? read_json_object(path) : Json::object();
}

Template read_template(const fs::path& path) {
  const std::string source = read_text_file(path);
  refuse_lfs_pointer(source, path);
  return {source, path};
}

Templates templates_given(const fs::path& replacement) {
  Templates found;
  if (replacement.empty()) return found;
  const Template& given = found.emplace("default", read_template(replacement)).first->second;
  if (!given.fault.empty()) given.refuse(given.fault);
  return found;
}

Templates templates_in_files(const fs::path& folder) {
  Templates found;
  if (const fs::path path = folder / "chat_template.jinja"; present(path)) {
    found.emplace("default", read_template(path));
  }
  for (const std::string name : {"default", "tool_use"}) {
    const fs::path path = folder / "additional_chat_templates" / (name + ".jinja");
    if (present(path)) found.insert_or_assign(name, read_template(path));
  }
  return found;
}

Templates templates_in_json(const Json& config, const fs::path& path) {
  Templates found;
  const auto add = [&](const Json& name, const Json& source) {
    if (!name.is_string() || !source.is_string()) {
      fail("chat_template in {} must be a string or a list of named templates; {}", path.string(),
           kRemedy);
    }
    found.insert_or_assign(name.get<std::string>(), Template(source.get<std::string>(), path));
  };
  const Json entry = config.value("chat_template", Json());
  if (entry.is_array()) {
    for (const Json& item : entry) {
      const Json& named = item.is_object() ? item : Json::object();
      add(named.value("name", Json()), named.value("template", Json()));
    }
  } else if (entry.is_object()) {
    for (const auto& item : entry.items()) add(item.key(), item.value());
  } else if (!entry.is_null()) {
    add("default", entry);
  }
  return found;
}

jinja::NamedValues special_tokens(Json config, const fs::path& folder) {
  // transformers reads the older file only if the config is of the older kind.
  if (!config.contains("added_tokens_decoder")) {
    config.update(read_if_present(folder / "special_tokens_map.json"));
  }
  jinja::NamedValues tokens;
  const auto add = [&](const std::string& name, const Json& token) {
    const Json text = token.is_object() ? token.value("content", Json()) : token;
    if (text.is_string()) tokens.emplace_back(name, Value::string(text.get<std::string>()));
  };
  for (const auto& item : config.items()) {
    if (item.key().ends_with("_token")) add(item.key(), item.value());
  }
  if (const Json extra = config.value("extra_special_tokens", Json()); extra.is_object()) {
    for (const auto& item : extra.items()) add(item.key(), item.value());
  }
  return tokens;
}

Value text_value(const std::string& text) {
  if (valid_utf8_prefix(text) < text.size()) fail("it is not valid UTF-8");
  return Value::string(text);
}

Value to_value(const OrderedJson& json, int depth = 0) {
  const jinja::DepthGuard guard(depth, kMaxJsonDepth + 1, "its nesting");
  if (json.is_string()) return text_value(json.get_ref<const std::string&>());
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_number_unsigned() && json.get<std::uint64_t>() > INT64_MAX) {
    return Value::string(std::to_string(json.get<std::uint64_t>()), jinja::Kind::kBigInteger);
  }
  if (json.is_number()) return Value::integer(json.get<std::int64_t>());
  if (!json.is_structured()) return Value::none();
  jinja::Values keys;
  jinja::Values values;
  for (const auto& item : json.items()) {
    if (json.is_object()) keys.push_back(text_value(item.key()));
    values.push_back(to_value(item.value(), depth));
  }
  return json.is_array() ? Value::sequence(std::move(values))
                         : Value::dict(std::move(keys), std::move(values));
}

bool has(const OrderedJson& object, const char* key) {
  return object.contains(key) && !object[key].is_null();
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
  // In transformers this is an option, not a variable; ignoring it would give another prompt.
  if (has(conversation, "continue_final_message") &&
      to_value(conversation["continue_final_message"]).is_true()) {
    fail("'continue_final_message' is not supported");
  }
}

void add_conversation(jinja::NamedValues& variables, const OrderedJson& conversation) {
  try {
    check_conversation(conversation);
    if (conversation.is_array()) {
      variables.emplace_back("messages", to_value(conversation));
      return;
    }
    for (const auto& item : conversation.items()) {
      variables.emplace_back(item.key(), to_value(item.value()));
    }
  } catch (const Error& error) {
    fail("cannot use the conversation: {}", error.what());
  }
}

}  // namespace

struct ChatTemplate::State {
  Templates templates;
  jinja::NamedValues special_tokens;
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder,
                                               const fs::path& replacement) {
  const fs::path config_path = folder / "tokenizer_config.json";
  const Json config = read_if_present(config_path);
  Templates templates = templates_given(replacement);
  if (templates.empty()) templates = templates_in_files(folder);
  if (templates.empty()) templates = templates_in_json(config, config_path);
  if (const fs::path path = folder / "chat_template.json"; templates.empty()) {
    templates = templates_in_json(read_if_present(path), path);
  }
  if (templates.empty()) return std::nullopt;
  return ChatTemplate(
      std::make_shared<const State>(State{std::move(templates), special_tokens(config, folder)}));
}

std::optional<ChatTemplate> ChatTemplate::from_sources(const Sources& sources,
                                                       const fs::path& replacement) {
  State state = {templates_given(replacement)};
  if (state.templates.empty()) {
    for (const auto& [name, source] : sources.templates) {
      state.templates.emplace(name, Template(source, sources.file));
    }
  }
  if (state.templates.empty()) return std::nullopt;
  for (const auto& [name, token] : sources.special_tokens) {
    if (valid_utf8_prefix(token) < token.size()) {
      fail("{}: {} is not valid UTF-8; get a fresh copy", sources.file.string(), name);
    }
    state.special_tokens.emplace_back(name, Value::string(token));
  }
  return ChatTemplate(std::make_shared<const State>(std::move(state)));
}

std::string ChatTemplate::render(const OrderedJson& conversation,
                                 bool add_generation_prompt) const {
  jinja::NamedValues variables = state_->special_tokens;
  variables.emplace_back("tools", Value::none());
  variables.emplace_back("documents", Value::none());
  variables.emplace_back("add_generation_prompt", Value::boolean(add_generation_prompt));
  add_conversation(variables, conversation);

  const Templates& templates = state_->templates;
  const bool for_tools = has(conversation, "tools") && templates.contains("tool_use");
  const auto found = templates.find(for_tools ? "tool_use" : "default");
  if (found == templates.end()) fail("the model has no chat template named 'default'; {}", kRemedy);
  const Template& chosen = found->second;
  if (!chosen.fault.empty()) chosen.refuse(chosen.fault);
  try {
    return jinja::render(chosen.root, variables);
  } catch (const jinja::Raised& raised) {
    fail("the chat template refuses this conversation: {}", one_line(raised.what()));
  } catch (const Error& error) {
    fail("the chat template in {} fails: {}; check the conversation, or {}", chosen.origin,
         one_line(error.what()), kRemedy);
  }
}

}  // namespace pd

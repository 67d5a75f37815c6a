#include "text/chat/chat_template.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/utf8.h"
#include "text/chat/conversation_values.h"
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
  std::string file;
  std::string source;
  jinja::Node root;
  std::string fault;  // why it did not parse, or empty

  Template(std::string_view text, const fs::path& path) : file(path.string()), source(text) {
    try {
      if (valid_utf8_prefix(source) < source.size()) fail("it is not valid UTF-8");
      root = jinja::parse(source);
    } catch (const Error& error) {
      fault = error.what();
    }
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    fail("the chat template in {} fails: {}; {}", file, one_line(cause), kRemedy);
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
    if (text.is_string()) tokens.emplace_back(name, Value::literal(text.get<std::string>()));
  };
  for (const auto& item : config.items()) {
    if (item.key().ends_with("_token")) add(item.key(), item.value());
  }
  if (const Json extra = config.value("extra_special_tokens", Json()); extra.is_object()) {
    for (const auto& item : extra.items()) add(item.key(), item.value());
  }
  return tokens;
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
    state.special_tokens.emplace_back(name, Value::literal(token));
  }
  return ChatTemplate(std::make_shared<const State>(std::move(state)));
}

bool ChatTemplate::mentions(std::string_view text) const {
  const auto in_source = [&](const auto& named) {
    return named.second.source.find(text) != std::string::npos;
  };
  const auto is_token = [&](const auto& named) { return named.second.as_string() == text; };
  return std::ranges::any_of(state_->templates, in_source) ||
         std::ranges::any_of(state_->special_tokens, is_token);
}

MarkedText ChatTemplate::render(const OrderedJson& conversation, bool add_generation_prompt) const {
  jinja::NamedValues variables = state_->special_tokens;
  variables.emplace_back("tools", Value::none());
  variables.emplace_back("documents", Value::none());
  const ConversationValues values(conversation);
  variables.emplace_back("add_generation_prompt",
                         Value::boolean(add_generation_prompt && !values.continues));
  variables.insert(variables.end(), values.variables.begin(), values.variables.end());

  const Templates& templates = state_->templates;
  const bool for_tools = values.has_tools && templates.contains("tool_use");
  const auto found = templates.find(for_tools ? "tool_use" : "default");
  if (found == templates.end()) fail("the model has no chat template named 'default'; {}", kRemedy);
  const Template& chosen = found->second;
  if (!chosen.fault.empty()) chosen.refuse(chosen.fault);
  MarkedText prompt;
  try {
    prompt = jinja::render(chosen.root, variables);
  } catch (const jinja::Raised& raised) {
    fail("the chat template refuses this conversation: {}", one_line(raised.what()));
  } catch (const Error& error) {
    fail("the chat template in {} fails: {}; check the conversation, or {}", chosen.file,
         one_line(error.what()), kRemedy);
  }
  return values.continues ? up_to_continuation(prompt) : prompt;
}

}  // namespace pd

#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "text/marked_text.h"

namespace pd {

// A model's own Jinja chat template, evaluated as transformers' apply_chat_template does it.
// Immutable and cheap to copy; any number of threads may render at once.
class ChatTemplate {
 public:
  // The template in `replacement` if that is given, else the one in `folder`, else nullopt.
  // Throws Error for a file that cannot be read, or a replacement that does not parse. If the
  // model's own template does not parse, render() says so, and the model still serves raw prompts.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder,
                                          const std::filesystem::path& replacement = {});

  // Templates that a model keeps in some other file than a folder's.
  struct Sources {
    std::filesystem::path file;                         // for messages
    std::map<std::string, std::string> templates;       // "default", and perhaps "tool_use"
    std::map<std::string, std::string> special_tokens;  // by variable, such as "bos_token"
  };
  // As load().
  static std::optional<ChatTemplate> from_sources(const Sources& sources,
                                                  const std::filesystem::path& replacement = {});

  // `conversation` is an array of messages, or an object with `messages`, optional `tools`, and
  // further keys that become template variables. The result holds any BOS that the model wants:
  // tokenize it without adding one. With the key `continue_final_message`, it ends where the last
  // message's text does. Throws Error if the conversation is malformed, or if the template refuses
  // it, fails or passes a limit.
  MarkedText render(const OrderedJson& conversation, bool add_generation_prompt = true) const;

  // Whether the template's source has this text, or a variable such as bos_token is it.
  bool mentions(std::string_view text) const;

 private:
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace pd

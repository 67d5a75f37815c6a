#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "text/chat/chat_template.h"
#include "text/reply/syntax.h"

namespace pd {

// What a chat template can show and in what shape, and how its model replies. All is found by
// rendering small conversations. Immutable.
class Dialect {
 public:
  // `ends` are the texts of the tokens that end a turn.
  Dialect(ChatTemplate chat_template, std::span<const std::string> ends);

  // Renders a conversation whose messages have OpenAI's shape, with a text as each `content` and
  // an object as each call's `arguments`. What the template cannot take as it is, it is given in
  // another shape. Throws as ChatTemplate::render does.
  MarkedText render(OrderedJson conversation, bool add_generation_prompt = true) const;

  // It has no calls if the template shows tools, but writes calls in a way that we cannot read.
  const std::shared_ptr<const ReplySyntax>& syntax() const { return syntax_; }
  // Whether the template knows nothing of tools, so that we describe them and their calls.
  bool is_generic() const { return generic_; }

 private:
  bool shows(OrderedJson messages, std::initializer_list<std::string_view> texts,
             const OrderedJson* tools = nullptr) const;
  void probe_roles();
  void probe_calls();
  void probe_reasoning();

  void reshape_tools(OrderedJson& conversation) const;
  void reshape_answer(OrderedJson& message, bool calls_as_text) const;
  OrderedJson with_roles_it_has(OrderedJson messages, bool results_as_text) const;

  ChatTemplate template_;
  std::shared_ptr<const ReplySyntax> syntax_;

  bool has_system_ = true;
  bool has_second_system_ = true;  // straight after the first
  bool has_later_system_ = true;
  bool has_second_user_ = true;  // straight after another
  bool has_user_after_tool_ = true;

  bool generic_ = false;
  std::optional<ChatTemplate> call_writer_;  // if calls have to go into the text
  bool has_own_calls_ = true;                // even if it shows no tools
  bool has_tool_role_ = true;
  bool has_bare_tools_ = true;  // without a description or parameters
  bool has_any_ids_ = true;     // not only those of nine letters and digits
  bool has_several_calls_ = true;
  bool has_object_arguments_ = true;

  std::string reasoning_key_ = "reasoning_content";  // empty for a part of the content
  bool has_text_beside_both_ = true;                 // reasoning and calls
};

}  // namespace pd

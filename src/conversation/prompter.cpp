#include "conversation/prompter.h"

#include <algorithm>

#include "conversation/call_grammar.h"
#include "conversation/control_tokens.h"
#include "conversation/omissions.h"
#include "engine/end_tokens.h"
#include "text/reply/pattern.h"

namespace pd {
namespace {

std::exception_ptr error_from(const std::function<void()>& action) {
  try {
    action();
    return nullptr;
  } catch (const Error&) {
    return std::current_exception();
  }
}

// Reply::text has the model's markup, which a template that writes its own cannot take again.
void split_markup(OrderedJson& message, const Dialect& dialect) {
  ReplyParser parser({dialect.syntax()});
  std::vector<ReplyDelta> deltas = parser.push(message["content"].get_ref<const std::string&>());
  std::ranges::move(parser.finish(), std::back_inserter(deltas));
  std::string content, reasoning;
  for (const ReplyDelta& delta : deltas)
    (delta.kind == ReplyDelta::Kind::kContent ? content : reasoning) += delta.text;
  message["content"] = std::move(content);
  if (!reasoning.empty()) message.emplace("reasoning_content", std::move(reasoning));
}

OrderedJson message_of(const Turn& turn) {
  OrderedJson message = {{"role", turn.role}, {"content", turn.content}};
  if (turn.name) message["name"] = *turn.name;
  if (turn.reasoning) message["reasoning_content"] = *turn.reasoning;
  if (turn.call_id) message["tool_call_id"] = *turn.call_id;
  for (const ToolCall& call : turn.calls) {
    OrderedJson& added = message["tool_calls"].emplace_back(OrderedJson{
        {"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
    if (call.id) added["id"] = *call.id;
  }
  return message;
}

// As Mistral's own library does. Returns false, and changes nothing, if the messages do not open
// with a system message or have no user's.
bool move_system_into_last_question(OrderedJson& messages) {
  const auto is_user = [](const OrderedJson& message) { return message["role"] == "user"; };
  const auto question = std::find_if(messages.rbegin(), messages.rend(), is_user);
  if (messages.front()["role"] != "system" || question == messages.rend()) return false;
  OrderedJson& text = (*question)["content"];
  text = messages.front()["content"].get<std::string>() + "\n\n" + text.get<std::string>();
  messages.erase(0);
  return true;
}

// Templates drop text beside a call on purpose, and some keep only the latest exchanges.
bool is_by_design(const Omission& part, const Chat& chat) {
  const Turn& turn = chat.turns[part.message];
  if (part.key != std::string_view("content")) return false;
  if (!turn.calls.empty()) return true;
  const auto is_user = [](const Turn& one) { return one.role == "user"; };
  const auto later = std::span(chat.turns).subspan(part.message + 1);
  return (is_user(turn) || turn.role == "assistant") && std::ranges::any_of(later, is_user);
}

bool continues_last_turn(const Chat& chat) {
  return chat.variables.value("continue_final_message", OrderedJson()) == true;
}

bool template_wrote(const MarkedText& prompt, std::string_view marker) {
  const std::string_view text = prompt.text();
  for (std::size_t at = text.find(marker); at != text.npos; at = text.find(marker, at + 1)) {
    if (prompt.origin_of(text.substr(at, marker.size())) == Origin::kTemplate) return true;
  }
  return false;
}

// Refuses, before any work, a text that would not fit even in the vocabulary's longest tokens.
void check_bytes(std::size_t bytes, const Tokenizer& tokenizer, const ContextLimit& context) {
  if (context.worth_counting(bytes) == SIZE_MAX) return;
  std::size_t longest = 1;
  for (Token token = 0; token < tokenizer.size(); ++token) {
    longest = std::max(longest, tokenizer.token_bytes(token).size());
  }
  if (bytes / longest > context.tokens()) context.check(std::nullopt);
}

Prompt prompt_of(Encoded encoded, const ContextLimit& context) {
  context.check(encoded.over_limit ? std::nullopt : std::optional(encoded.ids.size()));
  Prompt prompt = {.ids = std::move(encoded.ids)};
  if (encoded.dropped > 0) {
    prompt.notes.push_back(fmt::format(
        "the model's vocabulary cannot spell {} of the prompt's characters, so they are left out",
        encoded.dropped));
  }
  return prompt;
}

}  // namespace

Prompter::Prompter(ModelText& model, const std::vector<Token>& eos) {
  no_tokenizer_ = error_from([&] { tokenizer_ = model.tokenizer(); });
  // Only a tokenizer that is absent is excused, since a model's end token may be in it.
  if (no_tokenizer_ && model.has_tokenizer()) std::rethrow_exception(no_tokenizer_);
  template_is_broken_ = error_from([&] { model.has_chat_template(); }) != nullptr;
  no_template_ = error_from([&] { template_ = model.chat_template(); });
  if (!tokenizer_) {
    if (template_) dialect_.emplace(*template_, std::vector<std::string>());
    return;
  }
  spellers_ = find_spellers(*tokenizer_, template_ ? &*template_ : nullptr);
  if (!template_) return;
  std::vector<std::string> ends;
  for (const Token token : end_tokens(eos, *tokenizer_))
    ends.push_back(tokenizer_->token_bytes(token, true));
  std::erase(ends, "");  // of an id past the vocabulary
  const ReplySyntax& syntax = *dialect_.emplace(*template_, ends).syntax();
  for (const Token token : tokenizer_->added_tokens()) {
    if (tokenizer_->is_special(token) && syntax.mentions(tokenizer_->token_bytes(token)))
      markup_tokens_.push_back(token);
  }
  has_think_token_ = tokenizer_->encode(lead_of(syntax.think_open), false).size() == 1;
}

const Dialect& Prompter::dialect() const {
  if (no_template_) std::rethrow_exception(no_template_);
  return *dialect_;
}

const Tokenizer& Prompter::tokenizer() const {
  if (no_tokenizer_) std::rethrow_exception(no_tokenizer_);
  return *tokenizer_;
}

bool Prompter::has_chat_template() const {
  if (template_is_broken_) std::rethrow_exception(no_template_);
  return template_.has_value();
}

MarkedText Prompter::render(const OrderedJson& conversation) const {
  if (no_template_) std::rethrow_exception(no_template_);
  return template_->render(conversation);
}

Encoded Prompter::encode_chat(const MarkedText& text, std::size_t limit) const {
  return tokenizer().encode(text, {.spellers = spellers_, .limit = limit});
}

OrderedJson Prompter::conversation_of(const Chat& chat) const {
  if (chat.turns.empty()) fail<UsageError>("a conversation needs at least one message");
  const ReplySyntax& syntax = *dialect().syntax();
  if (!chat.tools.empty() && !syntax.calls) {
    throw ChatError("tools",
                    "cannot be used: the model's chat template writes tool calls in a way that "
                    "cannot be read back; pass another with --chat-template");
  }
  OrderedJson conversation = chat.variables;
  conversation.erase("tools");
  for (const Tool& tool : chat.tools) conversation["tools"].push_back(tool.definition);
  OrderedJson& messages = conversation["messages"] = OrderedJson::array();
  const bool marks_answers = !syntax.answer_opens.empty() &&
                             std::ranges::any_of(units_of(syntax.answer_opens.front()), is_marker);
  for (const Turn& turn : chat.turns) {
    messages.push_back(message_of(turn));
    const bool is_whole = &turn != &chat.turns.back() || !continues_last_turn(chat);
    if (turn.role == "assistant" && is_whole && marks_answers)
      split_markup(messages.back(), dialect());
  }
  return conversation;
}

MarkedText Prompter::render(const Chat& chat, std::vector<std::string>* notes) const {
  OrderedJson conversation = conversation_of(chat);
  std::vector<Omission> omitted = find_omissions(dialect(), conversation);
  // Mistral's templates show the system message only while the user has the last word.
  if (!omitted.empty() && omitted.front().message == 0 &&
      move_system_into_last_question(conversation["messages"])) {
    omitted = find_omissions(dialect(), conversation);
    for (Omission& part : omitted) ++part.message;
  }
  for (const Omission& part : omitted) {
    if (is_by_design(part, chat)) continue;
    throw ChatError(part.name(),
                    "would be lost, as the model's chat template has no place for it there; "
                    "move it into a user message, or pass another template with --chat-template");
  }
  if (notes && !omitted.empty()) {
    notes->push_back("the model's chat template leaves out some earlier text, such as " +
                     omitted.front().name());
  }
  return dialect().render(std::move(conversation));
}

// A model may think if it has a token for that, or if its template has just told it to.
ReplyFormat Prompter::format_after(const MarkedText& text, const Chat& chat) const {
  ReplyFormat format = {dialect().syntax()};
  const ReplySyntax& syntax = *format.syntax;
  const std::string_view last_text = chat.turns.back().content;
  if (continues_last_turn(chat) && !last_text.empty()) {
    const std::size_t open = last_text.rfind(syntax.think_open);
    format.starts_thinking =
        open != last_text.npos && last_text.find(syntax.think_close, open) == last_text.npos;
    format.may_think = false;
  } else {
    const bool template_thinks = template_wrote(text, syntax.think_open);
    const bool has_thought = !syntax.has_channels && ends_as(syntax.think_close, text.text());
    format.starts_thinking = template_thinks && ends_as(syntax.think_open, text.text());
    format.may_think = (has_think_token_ || template_thinks || syntax.has_channels) && !has_thought;
  }
  auto tools = std::make_shared<ToolTable>();
  for (const Tool& tool : chat.tools) {
    if (!tool.callable) continue;
    tools->add(tool.name, tool.definition["function"].value("parameters", OrderedJson()));
    format.tools = tools;
  }
  return format;
}

Prompt Prompter::prompt(const Chat& chat, const ContextLimit& context) const {
  std::size_t bytes = 0;
  for (const Turn& turn : chat.turns) {
    if (turn.role != "assistant") bytes += turn.content.size();  // a template may drop a thought
  }
  check_bytes(bytes, tokenizer(), context);
  std::vector<std::string> notes;
  const MarkedText text = render(chat, &notes);
  Prompt prompt = prompt_of(encode_chat(text, context.worth_counting(text.size())), context);
  prompt.notes.insert(prompt.notes.end(), notes.begin(), notes.end());
  const ReplyFormat& format = prompt.format.emplace(format_after(text, chat));
  prompt.continues_text = continues_last_turn(chat);
  prompt.grammar = answer_grammar(chat, dialect(), prompt.continues_text);
  prompt.text_is_free = !chat.constraint && !chat.must_call;
  if (prompt.grammar && (format.starts_thinking || format.may_think)) {
    prompt.grammar = prompt.grammar->after_thinking(*format.syntax, format.starts_thinking);
  }
  return prompt;
}

Prompt Prompter::prompt(std::string text, bool add_special, const ContextLimit& context) const {
  check_bytes(text.size(), tokenizer(), context);
  const EncodeRules rules = {.add_special = add_special,
                             .limit = context.worth_counting(text.size())};
  return prompt_of(tokenizer().encode({std::move(text), Origin::kTemplate}, rules), context);
}

}  // namespace pd

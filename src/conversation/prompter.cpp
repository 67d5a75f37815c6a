#include "conversation/prompter.h"

#include <algorithm>

#include "conversation/call_grammar.h"
#include "conversation/control_tokens.h"
#include "conversation/omissions.h"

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

// Mistral's templates refuse any id but nine letters and digits.
std::string call_id_for(const std::string& id, ToolStyle style) {
  const bool fits =
      id.size() == 9 && std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c); });
  if (style != ToolStyle::kMistral || fits) return id;
  return fmt::format("{:09x}", std::hash<std::string>()(id)).substr(0, 9);
}

OrderedJson message_of(const Turn& turn, ToolStyle style) {
  OrderedJson message = {{"role", turn.role}, {"content", turn.content}};
  if (turn.name) message["name"] = *turn.name;
  if (turn.reasoning) message["reasoning_content"] = *turn.reasoning;
  if (turn.call_id) message["tool_call_id"] = call_id_for(*turn.call_id, style);
  for (const ToolCall& call : turn.calls) {
    OrderedJson& added = message["tool_calls"].emplace_back(OrderedJson{
        {"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
    if (call.id) added["id"] = call_id_for(*call.id, style);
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

Prompter::Prompter(ModelText& model) {
  no_tokenizer_ = error_from([&] { tokenizer_ = model.tokenizer(); });
  // Only a tokenizer that is absent is excused, since a model's end token may be in it.
  if (no_tokenizer_ && model.has_tokenizer()) std::rethrow_exception(no_tokenizer_);
  template_is_broken_ = error_from([&] { model.has_chat_template(); }) != nullptr;
  no_template_ = error_from([&] { template_ = model.chat_template(); });
  if (template_) tool_style_ = find_tool_style(*template_);
  if (!tokenizer_) return;
  spellers_ = find_spellers(*tokenizer_, template_ ? &*template_ : nullptr);
  has_think_token_ = tokenizer_->encode(kThinkOpen, false).size() == 1;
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
  if (!chat.tools.empty() && template_ && tool_style_ == ToolStyle::kNone) {
    throw ChatError("tools",
                    "cannot be used: the model's chat template has no tool calls in the Qwen, "
                    "Llama 3 or Mistral style; pass one that has with --chat-template");
  }
  OrderedJson conversation = chat.variables;
  conversation.erase("tools");
  for (const Tool& tool : chat.tools) conversation["tools"].push_back(tool.definition);
  OrderedJson& messages = conversation["messages"] = OrderedJson::array();
  for (const Turn& turn : chat.turns) messages.push_back(message_of(turn, tool_style_));
  return conversation;
}

MarkedText Prompter::render(const Chat& chat, std::vector<std::string>* notes) const {
  OrderedJson conversation = conversation_of(chat);
  if (no_template_) std::rethrow_exception(no_template_);
  std::vector<Omission> omitted = find_omissions(*template_, conversation);
  // Mistral's templates show the system message only while the user has the last word.
  if (!omitted.empty() && omitted.front().message == 0 &&
      move_system_into_last_question(conversation["messages"])) {
    omitted = find_omissions(*template_, conversation);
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
  return render(conversation);
}

// A model may think if it has a token for that, or if its template has just told it to.
ReplyFormat Prompter::format_after(const MarkedText& text, const Chat& chat) const {
  ReplyFormat format;
  const std::string_view last_text = chat.turns.back().content;
  if (continues_last_turn(chat) && !last_text.empty()) {
    const std::size_t open = last_text.rfind(kThinkOpen);
    format.starts_thinking =
        open != last_text.npos && last_text.find(kThinkClose, open) == last_text.npos;
    format.may_think = false;
  } else {
    const bool template_thinks = template_wrote(text, kThinkOpen);
    format.starts_thinking = template_thinks && opens_thinking(text.text());
    format.may_think = (has_think_token_ || template_thinks) && !closes_thinking(text.text());
  }
  for (const Tool& tool : chat.tools) {
    if (!tool.callable) continue;
    format.tools = tool_style_;
    format.tool_names.push_back(tool.name);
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
  prompt.grammar = answer_grammar(chat, tool_style_);
  prompt.text_is_free = !chat.constraint && !chat.must_call;
  if (prompt.grammar && (format.starts_thinking || format.may_think)) {
    prompt.grammar = prompt.grammar->after_thinking(format.starts_thinking);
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

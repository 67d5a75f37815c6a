#include "server/choice.h"

#include <algorithm>

#include "base/utf8.h"
#include "server/responses.h"

namespace pd::server {
namespace {

OrderedJson chat_logprob(const Tokenizer& tokenizer, Token id, float logprob) {
  const std::string bytes = tokenizer.token_bytes(id);
  return {{"token", bytes},
          {"logprob", logprob},
          {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
}

// A plain completion's tokens are keys, so parts of characters must stay apart from one another.
std::string token_key(const Tokenizer& tokenizer, Token id) {
  std::string bytes = tokenizer.token_bytes(id);
  if (valid_utf8_prefix(bytes) == bytes.size()) return bytes;
  std::string escaped = "bytes:";
  for (const unsigned char byte : bytes) escaped += fmt::format("\\x{:02x}", byte);
  return escaped;
}

std::size_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

Choice::Choice(const CompletionRequest& request, int index, const ServedModel& model)
    : request_(request),
      model_(model),
      index_(index),
      text_options_{.tokenizer = &model.tokenizer,
                    .continues_text = !request.chat,
                    .stops = request.stops,
                    .on_text = [this](std::string_view piece) { on_text(piece); }} {
  const int prompt = index / request.choices_each;
  Request run = request.settings;
  run.prompt = request.prompts[prompt];
  run.sampling.seed += index % request.choices_each;
  if (request.grammar) {
    run.guide = model.guide(*request.grammar);
    run.eos = model.eos;  // nothing may follow a complete text
  }
  generation_ = model.engine.start(std::move(run));

  if (request.top_logprobs) {
    text_options_.on_token = [this](const OutputToken& token) { unreported_.push_back(token); };
  }
  if (request.chat) {
    text_options_.shown = model.markers;
    parser_.emplace(*request.chat);
    emit({{"role", "assistant"}, {"content", ""}});
  } else if (!request.echoes.empty()) {
    on_text(request.echoes[prompt]);
  }
}

void Choice::poll(std::chrono::microseconds patience) {
  if (answer_) return;
  answer_ = generation_->poll(text_options_, patience);
  if (!answer_) return;
  if (!parser_) return emit("", true);
  for (const ReplyDelta& delta : parser_->finish()) add(delta);
  emit(OrderedJson::object(), true);
}

void Choice::on_text(std::string_view piece) {
  if (parser_) {
    for (const ReplyDelta& delta : parser_->push(piece)) add(delta);
  } else {
    content_ += piece;
    emit(piece);
  }
}

void Choice::add(const ReplyDelta& delta) {
  const auto emit_call = [&](OrderedJson call) {
    call["index"] = calls_.size() - 1;
    emit({{"tool_calls", OrderedJson::array({std::move(call)})}});
  };
  switch (delta.kind) {
    case ReplyDelta::Kind::kContent:
      content_ += delta.text;
      return emit({{"content", delta.text}});
    case ReplyDelta::Kind::kReasoning:
      reasoning_ += delta.text;
      return emit({{"reasoning_content", delta.text}});
    case ReplyDelta::Kind::kCallName:
      // Nine characters, which every template accepts when the call comes back.
      calls_.push_back({{"id", random_id(9)},
                        {"type", "function"},
                        {"function", {{"name", delta.text}, {"arguments", ""}}}});
      return emit_call(calls_.back());
    case ReplyDelta::Kind::kCallArguments:
      calls_.back()["function"]["arguments"].get_ref<std::string&>() += delta.text;
      return emit_call({{"function", {{"arguments", delta.text}}}});
  }
}

void Choice::emit(OrderedJson content, bool last) {
  if (!request_.stream) return;
  deltas_.push_back(element(parser_ ? "delta" : "text", std::move(content), last));
}

OrderedJson Choice::whole() {
  if (!parser_) return element("text", content_, true);
  OrderedJson message = {{"role", "assistant"}, {"content", content_}, {"refusal", nullptr}};
  if (!reasoning_.empty()) message["reasoning_content"] = reasoning_;
  if (!calls_.empty()) {
    message["tool_calls"] = calls_;
    if (content_.empty()) message["content"] = nullptr;
  }
  return element("message", std::move(message), true);
}

OrderedJson Choice::element(const char* key, OrderedJson content, bool last) {
  const bool has_logprobs = request_.top_logprobs && (!request_.stream || !unreported_.empty());
  return {{"index", index_},
          {key, std::move(content)},
          {"logprobs", has_logprobs ? take_logprobs() : OrderedJson()},
          {"finish_reason", last ? OrderedJson(finish_reason()) : OrderedJson()}};
}

OrderedJson Choice::take_logprobs() {
  const Tokenizer& tokenizer = model_.tokenizer;
  const OrderedJson none = OrderedJson::array();
  OrderedJson all = parser_ ? OrderedJson{{"content", none}, {"refusal", nullptr}}
                            : OrderedJson{{"tokens", none},
                                          {"token_logprobs", none},
                                          {"top_logprobs", none},
                                          {"text_offset", none}};
  for (OutputToken& token : std::exchange(unreported_, {})) {
    token.top.resize(std::min<std::size_t>(token.top.size(), *request_.top_logprobs));
    if (parser_) {
      OrderedJson& entry =
          all["content"].emplace_back(chat_logprob(tokenizer, token.id, token.logprob));
      OrderedJson& top = entry["top_logprobs"] = none;
      for (const auto [id, logprob] : token.top)
        top.push_back(chat_logprob(tokenizer, id, logprob));
      continue;
    }
    all["tokens"].push_back(token_key(tokenizer, token.id));
    all["token_logprobs"].push_back(token.logprob);
    OrderedJson& top = all["top_logprobs"].emplace_back(OrderedJson::object());
    token.top.push_back({token.id, token.logprob});
    for (const auto [id, logprob] : token.top) top.emplace(token_key(tokenizer, id), logprob);
    all["text_offset"].push_back(reported_characters_);
    reported_characters_ += count_characters(tokenizer.token_bytes(token.id));
  }
  return all;
}

const char* Choice::finish_reason() const {
  if (answer_->outcome.finish != Finish::kStop) return "length";
  return parser_ && parser_->calls_complete() ? "tool_calls" : "stop";
}

}  // namespace pd::server

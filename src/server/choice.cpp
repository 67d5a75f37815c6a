#include "server/choice.h"

#include "engine/reply_json.h"
#include "server/api_error.h"

namespace pd::server {

Choice::Choice(const CompletionRequest& request, int index, const ServedModel& model)
    : request_(request), index_(index), model_(model) {
  if (request.top_logprobs) {
    logprobs_.emplace(model.tokenizer(), request.is_chat, *request.top_logprobs);
  }
  if (request.settings.scores_prompt) logprobs_->add({.id = prompt().ids.front()});
  if (request.is_chat) {
    emit({{"role", "assistant"}, {"content", ""}});
  } else if (!request.echoes.empty()) {
    add({ReplyDelta::Kind::kContent, request.echoes[index / request.settings.choices]});
  }
}

void Choice::add(const OutputToken& token) {
  if (logprobs_) logprobs_->add(token);
}

void Choice::end(const ReplyEnd& end) {
  end_ = &end;
  emit(request_.is_chat ? OrderedJson::object() : OrderedJson(""), true);
}

void Choice::add_timings_to(OrderedJson& json) const {
  add_plan_and_timings(json, model_.responder->report(prompt(), end_->answer));
}

std::vector<OrderedJson> Choice::take_deltas() {
  // A prompt's scores have no text to go with.
  if (request_.settings.scores_prompt && !logprobs_->empty() && !end_) emit("");
  return std::exchange(deltas_, {});
}

void Choice::add(const ReplyDelta& delta) {
  const auto emit_call = [&](OrderedJson call) {
    call["index"] = calls_.size() - 1;
    emit({{"tool_calls", OrderedJson::array({std::move(call)})}});
  };
  switch (delta.kind) {
    case ReplyDelta::Kind::kContent:
      content_ += delta.text;
      return emit(request_.is_chat ? OrderedJson{{"content", delta.text}}
                                   : OrderedJson(delta.text));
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
    case ReplyDelta::Kind::kMarkup:
      return;
  }
}

void Choice::emit(OrderedJson content, bool last) {
  if (!request_.stream) return;
  deltas_.push_back(
      {{"index", index_},
       {request_.is_chat ? "delta" : "text", std::move(content)},
       {"logprobs", logprobs_ && !logprobs_->empty() ? logprobs_->take() : OrderedJson()},
       {"finish_reason", last ? OrderedJson(finish_reason(*end_)) : OrderedJson()}});
}

OrderedJson Choice::message() const {
  OrderedJson message = {{"role", "assistant"}, {"content", content_}, {"refusal", nullptr}};
  if (!reasoning_.empty()) message["reasoning_content"] = reasoning_;
  if (!calls_.empty()) {
    message["tool_calls"] = calls_;
    if (content_.empty()) message["content"] = nullptr;
  }
  return message;
}

void Choice::write_whole(const Sink& sink) const {
  sink(fmt::format(R"({{"index":{},"{}":{},"logprobs":)", index_,
                   request_.is_chat ? "message" : "text",
                   json_text(request_.is_chat ? message() : OrderedJson(content_))));
  logprobs_ ? logprobs_->write(sink) : sink("null");
  sink(fmt::format(R"(,"finish_reason":"{}"}})", finish_reason(*end_)));
}

}  // namespace pd::server

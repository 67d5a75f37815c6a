#include "server/choice.h"

#include "server/responses.h"

namespace pd::server {

Choice::Choice(const CompletionRequest& request, int index, const ServedModel& model,
               std::unique_ptr<ReplyStream> stream)
    : request_(request), index_(index), stream_(std::move(stream)) {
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

bool Choice::poll(std::chrono::microseconds patience) {
  if (end_) return false;
  std::vector<ReplyEvent> events = stream_->poll(patience);
  for (ReplyEvent& event : events) {
    if (auto* token = std::get_if<OutputToken>(&event)) {
      if (logprobs_) logprobs_->add(std::move(*token));
    } else if (const auto* delta = std::get_if<ReplyDelta>(&event)) {
      add(*delta);
    } else {
      end_ = std::get<ReplyEnd>(std::move(event));
      emit(request_.is_chat ? OrderedJson::object() : OrderedJson(""), true);
    }
  }
  // A prompt's scores have no text to go with.
  if (request_.settings.scores_prompt && !logprobs_->empty() && !end_) emit("");
  return !events.empty();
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
       {"finish_reason", last ? OrderedJson(finish_reason()) : OrderedJson()}});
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
  sink(fmt::format(R"(,"finish_reason":"{}"}})", finish_reason()));
}

const char* Choice::finish_reason() const {
  if (end_->answer.outcome.finish != Finish::kStop) return "length";
  return end_->calls_tools ? "tool_calls" : "stop";
}

}  // namespace pd::server

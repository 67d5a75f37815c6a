#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/logprobs.h"
#include "server/request.h"

namespace pd::server {

// One of a request's answers, from a reply's events to an element of OpenAI's `choices`.
class Choice {
 public:
  // `request` and `model` must outlive this.
  Choice(const CompletionRequest& request, int index, const ServedModel& model);

  void add(const OutputToken& token);
  void add(const ReplyDelta& delta);
  void end(const ReplyEnd& end);  // which must outlive this
  // Adds `run`'s plan and timings, once it has ended.
  void add_timings_to(OrderedJson& json) const;

  // For a stream: what is new since the last call. The last of them all has the finish reason.
  std::vector<OrderedJson> take_deltas();
  // For a reply that is not streamed, once the answer has ended.
  void write_whole(const Sink& sink) const;

 private:
  const Prompt& prompt() const { return request_.prompts[index_ / request_.settings.choices]; }
  void emit(OrderedJson content, bool last = false);
  OrderedJson message() const;

  const CompletionRequest& request_;
  int index_;
  const ServedModel& model_;
  const ReplyEnd* end_ = nullptr;

  std::string content_;
  std::string reasoning_;
  OrderedJson calls_ = OrderedJson::array();
  std::optional<Logprobs> logprobs_;
  std::vector<OrderedJson> deltas_;
};

}  // namespace pd::server

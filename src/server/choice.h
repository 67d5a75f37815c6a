#pragma once

#include <memory>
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
  Choice(const CompletionRequest& request, int index, const ServedModel& model,
         std::unique_ptr<ReplyStream> stream);

  // Takes in some of what has arrived, waiting up to `patience` for it, and returns whether
  // anything had. Throws Error if the answer failed.
  bool poll(std::chrono::microseconds patience);
  // Once it has ended.
  const std::optional<ReplyEnd>& end() const { return end_; }
  const Prompt& prompt() const { return request_.prompts[index_ / request_.settings.choices]; }
  const char* finish_reason() const;

  // For a stream: what is new since the last call. The last of them all has the finish reason.
  std::vector<OrderedJson> take_deltas() { return std::exchange(deltas_, {}); }
  // For a reply that is not streamed, once the answer has ended.
  void write_whole(const Sink& sink) const;

 private:
  void add(const ReplyDelta& delta);
  void emit(OrderedJson content, bool last = false);
  OrderedJson message() const;

  const CompletionRequest& request_;
  int index_;
  std::unique_ptr<ReplyStream> stream_;
  std::optional<ReplyEnd> end_;

  std::string content_;
  std::string reasoning_;
  OrderedJson calls_ = OrderedJson::array();
  std::optional<Logprobs> logprobs_;
  std::vector<OrderedJson> deltas_;
};

}  // namespace pd::server

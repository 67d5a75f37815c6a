#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "server/request.h"

namespace pd::server {

// One of a request's answers, from the engine's tokens to an element of OpenAI's `choices`.
class Choice {
 public:
  // Starts the answer. Throws as Engine::start does. Both arguments must outlive this.
  Choice(const CompletionRequest& request, int index, const ServedModel& model);
  Choice(const Choice&) = delete;
  Choice& operator=(const Choice&) = delete;

  // Takes in what has arrived, waiting up to `patience` for it. Throws Error if the answer failed.
  void poll(std::chrono::microseconds patience);
  // Once it has ended.
  const std::optional<Answer>& answer() const { return answer_; }

  // For a stream: what is new since the last call. The last of them all has the finish reason.
  std::vector<OrderedJson> take_deltas() { return std::exchange(deltas_, {}); }
  // For a reply that is not streamed, once the answer has ended.
  OrderedJson whole();

 private:
  void on_text(std::string_view piece);
  void add(const ReplyDelta& delta);
  void emit(OrderedJson content, bool last = false);
  OrderedJson element(const char* key, OrderedJson content, bool last);
  OrderedJson take_logprobs();
  const char* finish_reason() const;

  const CompletionRequest& request_;
  const ServedModel& model_;
  int index_;
  TextOptions text_options_;
  std::unique_ptr<Generation> generation_;
  std::optional<Answer> answer_;

  std::optional<ReplyParser> parser_;  // for a chat
  std::string content_;
  std::string reasoning_;
  OrderedJson calls_ = OrderedJson::array();
  std::vector<OutputToken> unreported_;  // whose log-probabilities are still to be sent
  std::size_t reported_characters_ = 0;
  std::vector<OrderedJson> deltas_;
};

}  // namespace pd::server

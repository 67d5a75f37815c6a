#pragma once

#include <deque>
#include <functional>
#include <string>

#include "server/choice.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/request_log.h"

namespace pd::server {

// A chat or plain completion that is under way. Dropping it cancels what is left of it.
class Completion {
 public:
  // Starts every choice, or throws as Responder::start does. `abandoned` is polled, and ends the
  // work.
  Completion(CompletionRequest request, const ServedModel& model, Metrics& metrics,
             std::shared_ptr<LogEntry> log, std::function<bool()> abandoned);
  ~Completion();

  // Call one of these, once. The first throws ApiError if the answer fails; the second says so in
  // a last event.
  void wait();
  void stream(const HttpWrite& write);
  // The whole reply, after `wait`.
  void write(const Sink& sink) const;

 private:
  // Waits a moment for news. Returns whether every choice has ended. Throws ApiError.
  bool poll();
  void summarise();
  void add_account_of(const Choice& choice, OrderedJson& json) const;
  OrderedJson envelope() const;
  OrderedJson chunk_of(OrderedJson choices) const;
  OrderedJson usage() const;

  CompletionRequest request_;
  const ServedModel& model_;
  Metrics& metrics_;
  std::shared_ptr<LogEntry> log_;
  std::function<bool()> abandoned_;
  std::string id_;
  std::int64_t created_;
  std::deque<Choice> choices_;
  bool is_behind_ = false;  // the last poll found news, so there may be more
  std::string failure_;
};

}  // namespace pd::server

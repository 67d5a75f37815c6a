#pragma once

#include <deque>
#include <functional>
#include <string>

#include "server/choice.h"
#include "server/http.h"
#include "server/metrics.h"

namespace pd::server {

// A chat or plain completion that is under way. Dropping it cancels what is left of it.
class Completion {
 public:
  // Starts every choice, or throws as Engine::start does. `abandoned` is polled, and ends the work.
  Completion(CompletionRequest request, const ServedModel& model, Metrics& metrics,
             std::function<bool()> abandoned);
  ~Completion();

  // Call one of these, once. The first throws ApiError if the answer fails; the second says so in
  // a last event.
  OrderedJson wait();
  void stream(const HttpWrite& write);

 private:
  // Waits a moment for news. Returns whether every choice has ended. Throws ApiError.
  bool poll();
  OrderedJson envelope(OrderedJson choices) const;
  OrderedJson usage() const;

  CompletionRequest request_;
  const ServedModel& model_;
  Metrics& metrics_;
  std::function<bool()> abandoned_;
  std::string id_;
  std::int64_t created_;
  std::deque<Choice> choices_;
  bool failed_ = false;
};

}  // namespace pd::server

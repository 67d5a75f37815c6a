#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/http.h"
#include "server/metrics.h"
#include "server/reply_writer.h"
#include "server/request.h"
#include "server/request_log.h"

namespace pd::server {

// The request outlives the writer.
using MakeWriter = std::function<std::unique_ptr<ReplyWriter>(const CompletionRequest&)>;

// A request of any protocol that is being answered. Dropping it cancels what is left of it.
class Completion {
 public:
  // Starts every choice, or throws as Responder::start does. `abandoned` is polled, and ends the
  // work.
  Completion(CompletionRequest request, ModelLease model, const MakeWriter& make_writer,
             Metrics& metrics, std::shared_ptr<LogEntry> log, std::function<bool()> abandoned);
  ~Completion();

  // Call one of these, once. The first throws ApiError if the answer fails; the second says so in
  // a last event.
  void wait();
  void stream(const HttpWrite& write);
  // The whole reply, after `wait`.
  void write(const Sink& sink) const { writer_->write_whole(sink); }

 private:
  // Waits a moment for news. Returns whether every choice has ended. Throws ApiError.
  bool poll();
  void take(std::size_t choice, ReplyEvent event);
  bool has_ended() const;
  Usage usage() const;
  void summarise();

  ModelLease model_;
  CompletionRequest request_;
  Metrics& metrics_;
  std::shared_ptr<LogEntry> log_;
  std::function<bool()> abandoned_;
  std::vector<std::unique_ptr<ReplyStream>> streams_;
  std::vector<std::optional<ReplyEnd>> ends_;
  std::unique_ptr<ReplyWriter> writer_;
  bool is_behind_ = false;  // the last poll found news, so there may be more
  std::string failure_;
};

}  // namespace pd::server

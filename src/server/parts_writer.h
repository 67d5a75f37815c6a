#pragma once

#include <optional>
#include <string>
#include <utility>

#include "server/reply_writer.h"
#include "server/request.h"

namespace pd::server {

// For the protocols whose one answer is a list of thoughts, texts and calls, and whose events have
// names.
class PartsWriter : public ReplyWriter {
 public:
  // Both must outlive this.
  PartsWriter(const CompletionRequest& request, const ServedModel& model)
      : request_(request), model_(model) {}

  using ReplyWriter::add;
  void add(std::size_t choice, const ReplyDelta& delta) final;
  void end(std::size_t choice, const ReplyEnd& end) final;
  std::string take_events() final { return std::exchange(events_, {}); }

 protected:
  using Kind = ReplyDelta::Kind;

  struct Part {
    Kind kind;         // kReasoning, kContent or kCallArguments
    std::string name;  // of the tool
    std::string text;
    bool is_whole = true;
  };

  // Each is about the last part.
  virtual void open(const Part& part, std::size_t index) = 0;
  virtual void extend(const Part& part, std::size_t index, const std::string& text) = 0;
  virtual void close(const Part& part, std::size_t index) = 0;

  // Does nothing unless the reply is a stream.
  void emit(const std::string& type, const OrderedJson& fields);
  // These two hold once the answer has ended.
  const ReplyEnd& ending() const { return *end_; }
  void add_timings_to(OrderedJson& json) const;

  const CompletionRequest& request() const { return request_; }
  const ServedModel& model() const { return model_; }

 private:
  const CompletionRequest& request_;
  const ServedModel& model_;
  std::optional<Part> part_;
  std::size_t index_ = 0;
  const ReplyEnd* end_ = nullptr;
  std::string events_;
};

}  // namespace pd::server

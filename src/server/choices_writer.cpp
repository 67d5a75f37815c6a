#include "server/choices_writer.h"

#include <ctime>
#include <deque>

#include "server/choice.h"

namespace pd::server {
namespace {

std::string event(const OrderedJson& data) { return "data: " + json_text(data) + "\n\n"; }

class ChoicesWriter final : public ReplyWriter {
 public:
  ChoicesWriter(const CompletionRequest& request, const ServedModel& model) : request_(request) {
    const char* kind = !request.is_chat ? "text_completion"
                       : request.stream ? "chat.completion.chunk"
                                        : "chat.completion";
    envelope_ = {{"id", (request.is_chat ? "chatcmpl-" : "cmpl-") + random_id(24)},
                 {"object", kind},
                 {"created", std::time(nullptr)},
                 {"model", model.name}};
    for (int i = 0; i < std::ssize(request.prompts) * request.settings.choices; ++i)
      choices_.emplace_back(request, i, model);
  }

  void add(std::size_t choice, const OutputToken& token) override { choices_[choice].add(token); }
  void add(std::size_t choice, const ReplyDelta& delta) override { choices_[choice].add(delta); }
  void end(std::size_t choice, const ReplyEnd& end) override { choices_[choice].end(end); }

  void finish(const Usage& usage) override {
    usage_ = {{"prompt_tokens", usage.prompt},
              {"completion_tokens", usage.output},
              {"total_tokens", usage.prompt + usage.output},
              {"prompt_tokens_details", {{"cached_tokens", usage.cached}}}};
    if (const std::optional<ReplyFormat>& format = request_.prompts.front().format;
        format && (format->starts_thinking || format->may_think)) {
      usage_["completion_tokens_details"] = {{"reasoning_tokens", usage.reasoning}};
    }
  }

  std::string take_events() override {
    std::string events;
    for (Choice& choice : choices_) {
      for (OrderedJson& delta : choice.take_deltas()) {
        const bool last = !delta["finish_reason"].is_null();
        OrderedJson chunk = chunk_of(OrderedJson::array({std::move(delta)}), nullptr);
        if (last) choice.add_timings_to(chunk);
        events += event(chunk);
      }
    }
    if (usage_.is_null()) return events;
    if (request_.stream_usage) events += event(chunk_of(OrderedJson::array(), usage_));
    return events + "data: [DONE]\n\n";
  }

  std::string failure(const ApiError& error) override { return event(error_json(error)); }

  void write_whole(const Sink& sink) const override {
    const std::string head = json_text(envelope_);
    sink(std::string_view(head).substr(0, head.size() - 1));
    for (const Choice& choice : choices_) {
      sink(&choice == &choices_.front() ? R"(,"choices":[)" : ",");
      choice.write_whole(sink);
    }
    OrderedJson tail = {{"usage", usage_}};
    choices_.front().add_timings_to(tail);
    sink("]," + json_text(tail).substr(1));
  }

 private:
  OrderedJson chunk_of(OrderedJson choices, const OrderedJson& usage) const {
    OrderedJson chunk = envelope_;
    chunk["choices"] = std::move(choices);
    if (request_.stream_usage) chunk["usage"] = usage;
    return chunk;
  }

  const CompletionRequest& request_;
  OrderedJson envelope_;
  std::deque<Choice> choices_;
  OrderedJson usage_;  // null until the end
};

}  // namespace

std::unique_ptr<ReplyWriter> make_choices_writer(const CompletionRequest& request,
                                                 const ServedModel& model) {
  return std::make_unique<ChoicesWriter>(request, model);
}

}  // namespace pd::server

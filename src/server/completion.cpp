#include "server/completion.h"

#include <algorithm>
#include <ctime>

#include "engine/account.h"
#include "server/responses.h"

namespace pd::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kKeepAliveInterval = 1s;
// How soon a client's leaving is noticed while no token comes.
constexpr auto kPatience = 5ms;

std::string event(const OrderedJson& data) { return "data: " + json_text(data) + "\n\n"; }

}  // namespace

Completion::Completion(CompletionRequest request, const ServedModel& model, Metrics& metrics,
                       std::shared_ptr<LogEntry> log, std::function<bool()> abandoned)
    : request_(std::move(request)),
      model_(model),
      metrics_(metrics),
      log_(std::move(log)),
      abandoned_(std::move(abandoned)),
      id_((request_.is_chat ? "chatcmpl-" : "cmpl-") + random_id(24)),
      created_(std::time(nullptr)) {
  for (auto& stream : model.responder->start(request_.prompts, request_.settings)) {
    choices_.emplace_back(request_, static_cast<int>(choices_.size()), model, std::move(stream));
  }
  request_.settings.handover.reset();  // the choices have it now
}

Completion::~Completion() {
  for (const Choice& choice : choices_) {
    if (choice.end()) {
      metrics_.count(choice.end()->answer);
    } else {
      metrics_.count(failure_.empty() ? Finish::kCancelled : Finish::kFailed);
    }
  }
  summarise();
}

void Completion::summarise() {
  if (!std::ranges::all_of(choices_,
                           [](const Choice& choice) { return choice.end().has_value(); })) {
    return log_->add(failure_.empty() ? "cancelled" : "failed: " + failure_);
  }
  const OrderedJson counts = usage();
  log_->add(fmt::format("{} tokens in ({} cached), {} out", counts["prompt_tokens"].dump(),
                        counts["prompt_tokens_details"]["cached_tokens"].dump(),
                        counts["completion_tokens"].dump()));
  log_->add_prefill(choices_.front().end()->answer);
  log_->add(choices_.size() == 1 ? choices_.front().finish_reason()
                                 : fmt::format("{} choices", choices_.size()));
}

bool Completion::poll() {
  if (abandoned_()) throw ApiError(503, "the server stopped before the answer was complete");
  bool ended = true;
  const bool waits = !std::exchange(is_behind_, false);
  try {
    // They run in the same steps, so waiting for one is waiting for all.
    for (Choice& choice : choices_) {
      if (choice.end()) continue;
      is_behind_ |= choice.poll(ended && waits ? kPatience : 0ms);
      if (choice.end()) log_->add_fallbacks(choice.end()->answer.outcome);
      ended &= choice.end().has_value();
    }
  } catch (const Error& error) {
    failure_ = error.what();
    throw ApiError(500, error.what());
  }
  return ended;
}

void Completion::wait() {
  while (!poll()) continue;
}

void Completion::write(const Sink& sink) const {
  const std::string head = json_text(envelope());
  sink(std::string_view(head).substr(0, head.size() - 1));
  for (const Choice& choice : choices_) {
    sink(&choice == &choices_.front() ? R"(,"choices":[)" : ",");
    choice.write_whole(sink);
  }
  OrderedJson tail = {{"usage", usage()}};
  add_account_of(choices_.front(), tail);
  sink("]," + json_text(tail).substr(1));
}

void Completion::add_account_of(const Choice& choice, OrderedJson& json) const {
  add_account(json, model_.responder->report(choice.prompt(), choice.end()->answer));
}

void Completion::stream(const HttpWrite& write) {
  auto last_write = Clock::now();
  try {
    for (bool ended = false; !ended;) {
      ended = poll();
      std::string events;
      for (Choice& choice : choices_) {
        for (OrderedJson& delta : choice.take_deltas()) {
          const bool last = !delta["finish_reason"].is_null();
          OrderedJson chunk = chunk_of(OrderedJson::array({std::move(delta)}));
          if (request_.stream_usage) chunk["usage"] = nullptr;
          if (last) add_account_of(choice, chunk);
          events += event(chunk);
        }
      }
      if (events.empty() && Clock::now() - last_write < kKeepAliveInterval) continue;
      if (!write(events.empty() ? ": keep-alive\n\n" : events)) return;
      last_write = Clock::now();
    }
  } catch (const std::exception& error) {
    write(event(error_json(refusal_for(error))));
    return;
  }
  if (request_.stream_usage) {
    OrderedJson chunk = chunk_of(OrderedJson::array());
    chunk["usage"] = usage();
    write(event(chunk));
  }
  write("data: [DONE]\n\n");
}

OrderedJson Completion::envelope() const {
  const char* kind = !request_.is_chat ? "text_completion"
                     : request_.stream ? "chat.completion.chunk"
                                       : "chat.completion";
  return {{"id", id_}, {"object", kind}, {"created", created_}, {"model", model_.name}};
}

OrderedJson Completion::chunk_of(OrderedJson choices) const {
  OrderedJson chunk = envelope();
  chunk["choices"] = std::move(choices);
  return chunk;
}

// A prompt counts once, however many choices it has.
OrderedJson Completion::usage() const {
  std::size_t prompt = 0;
  std::size_t cached = 0;
  std::size_t output = 0;
  std::size_t reasoning = 0;
  for (std::size_t i = 0; i < request_.prompts.size(); ++i) {
    prompt += request_.prompts[i].ids.size();
    cached += choices_[i * request_.settings.choices].end()->answer.outcome.cached_tokens();
  }
  for (const Choice& choice : choices_) {
    output += choice.end()->answer.tokens.size();
    reasoning += choice.end()->reasoning_tokens;
  }
  OrderedJson usage = {{"prompt_tokens", prompt},
                       {"completion_tokens", output},
                       {"total_tokens", prompt + output},
                       {"prompt_tokens_details", {{"cached_tokens", cached}}}};
  if (const std::optional<ReplyFormat>& format = request_.prompts.front().format;
      format && (format->starts_thinking || format->may_think)) {
    usage["completion_tokens_details"] = {{"reasoning_tokens", reasoning}};
  }
  return usage;
}

}  // namespace pd::server

#include "server/completion.h"

#include <algorithm>

namespace pd::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kKeepAliveInterval = 1s;
// How soon a client's leaving is noticed while no token comes.
constexpr auto kPatience = 5ms;

}  // namespace

Completion::Completion(CompletionRequest request, ModelLease model, const MakeWriter& make_writer,
                       Metrics& metrics, std::shared_ptr<LogEntry> log,
                       std::function<bool()> abandoned)
    : model_(std::move(model)),
      request_(std::move(request)),
      metrics_(metrics),
      log_(std::move(log)),
      abandoned_(std::move(abandoned)),
      streams_(model_->responder->start(request_.prompts, request_.settings)),
      ends_(streams_.size()),
      writer_(make_writer(request_)) {
  request_.settings.handover.reset();  // the streams have it now
}

Completion::~Completion() {
  for (const std::optional<ReplyEnd>& end : ends_) {
    if (end) {
      metrics_.count(end->answer);
    } else {
      metrics_.count(failure_.empty() ? Finish::kCancelled : Finish::kFailed);
    }
  }
  summarise();
}

bool Completion::has_ended() const {
  return std::ranges::all_of(ends_, [](const auto& end) { return end.has_value(); });
}

Usage Completion::usage() const {
  Usage usage;
  for (std::size_t i = 0; i < request_.prompts.size(); ++i) {
    usage.prompt += request_.prompts[i].ids.size();
    usage.cached += ends_[i * request_.settings.choices]->answer.outcome.cached_tokens();
  }
  for (const std::optional<ReplyEnd>& end : ends_) {
    usage.output += end->answer.tokens.size();
    usage.reasoning += end->reasoning_tokens;
  }
  return usage;
}

void Completion::summarise() {
  if (!has_ended()) return log_->add(failure_.empty() ? "cancelled" : "failed: " + failure_);
  const Usage counts = usage();
  log_->add(
      fmt::format("{} tokens in ({} cached), {} out", counts.prompt, counts.cached, counts.output));
  log_->add_prefill(ends_.front()->answer);
  log_->add(ends_.size() == 1 ? finish_reason(*ends_.front())
                              : fmt::format("{} choices", ends_.size()));
}

void Completion::take(std::size_t choice, ReplyEvent event) {
  if (const auto* token = std::get_if<OutputToken>(&event)) return writer_->add(choice, *token);
  if (const auto* delta = std::get_if<ReplyDelta>(&event)) return writer_->add(choice, *delta);
  const ReplyEnd& end = ends_[choice].emplace(std::get<ReplyEnd>(std::move(event)));
  log_->add_fallbacks(end.answer.outcome);
  writer_->end(choice, end);
}

bool Completion::poll() {
  if (abandoned_()) throw ApiError(503, "the server stopped before the answer was complete");
  // They run in the same steps, so waiting for one is waiting for all.
  bool waits = !std::exchange(is_behind_, false);
  try {
    for (std::size_t choice = 0; choice < streams_.size(); ++choice) {
      if (ends_[choice]) continue;
      for (ReplyEvent& event : streams_[choice]->poll(waits ? kPatience : 0ms)) {
        is_behind_ = true;
        take(choice, std::move(event));
      }
      waits &= ends_[choice].has_value();
    }
  } catch (const Error& error) {
    failure_ =
        dynamic_cast<const SchemaBreach*>(&error) ? "the answer broke its schema" : error.what();
    throw ApiError(500, error.what());
  }
  if (!has_ended()) return false;
  writer_->finish(usage());
  return true;
}

void Completion::wait() {
  while (!poll()) continue;
}

void Completion::stream(const HttpWrite& write) {
  auto last_write = Clock::now();
  try {
    for (bool ended = false; !ended;) {
      ended = poll();
      const std::string events = writer_->take_events();
      if (events.empty() && Clock::now() - last_write < kKeepAliveInterval) continue;
      if (!write(events.empty() ? writer_->keep_alive() : events)) return;
      last_write = Clock::now();
    }
  } catch (const std::exception& error) {
    write(writer_->failure(refusal_for(error)));
  }
}

}  // namespace pd::server

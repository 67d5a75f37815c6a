#include "server/completion.h"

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
                       std::function<bool()> abandoned)
    : request_(std::move(request)),
      model_(model),
      metrics_(metrics),
      abandoned_(std::move(abandoned)),
      id_((request_.chat ? "chatcmpl-" : "cmpl-") + random_id(24)),
      created_(std::time(nullptr)) {
  while (choices_.size() < request_.prompts.size() * request_.choices_each) {
    choices_.emplace_back(request_, static_cast<int>(choices_.size()), model);
  }
  request_.settings.handover.reset();  // the choices have it now
}

Completion::~Completion() {
  for (const Choice& choice : choices_) {
    if (choice.answer()) {
      metrics_.count(*choice.answer());
    } else {
      metrics_.count(failed_ ? Finish::kFailed : Finish::kCancelled);
    }
  }
}

bool Completion::poll() {
  if (abandoned_()) throw ApiError(503, "the server stopped before the answer was complete");
  bool ended = true;
  try {
    // They run in the same steps, so waiting for one is waiting for all.
    for (Choice& choice : choices_) {
      choice.poll(ended ? kPatience : 0ms);
      ended &= choice.answer().has_value();
    }
  } catch (const Error& error) {
    failed_ = true;
    throw ApiError(500, error.what());
  }
  return ended;
}

OrderedJson Completion::wait() {
  while (!poll()) continue;
  OrderedJson choices = OrderedJson::array();
  for (Choice& choice : choices_) choices.push_back(choice.whole());
  OrderedJson reply = envelope(std::move(choices));
  reply["usage"] = usage();
  add_account(reply, make_reply(*choices_.front().answer(), model_.engine));
  return reply;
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
          OrderedJson chunk = envelope(OrderedJson::array({std::move(delta)}));
          if (request_.stream_usage) chunk["usage"] = nullptr;
          if (last) add_account(chunk, make_reply(*choice.answer(), model_.engine));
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
    OrderedJson chunk = envelope(OrderedJson::array());
    chunk["usage"] = usage();
    write(event(chunk));
  }
  write("data: [DONE]\n\n");
}

OrderedJson Completion::envelope(OrderedJson choices) const {
  const char* kind = !request_.chat    ? "text_completion"
                     : request_.stream ? "chat.completion.chunk"
                                       : "chat.completion";
  return {{"id", id_},
          {"object", kind},
          {"created", created_},
          {"model", model_.name},
          {"choices", std::move(choices)}};
}

// A prompt counts once, however many choices it has.
OrderedJson Completion::usage() const {
  std::size_t prompt = 0;
  std::size_t cached = 0;
  std::size_t output = 0;
  for (std::size_t i = 0; i < request_.prompts.size(); ++i) {
    prompt += request_.prompts[i].size();
    cached += choices_[i * request_.choices_each].answer()->outcome.cached_tokens();
  }
  for (const Choice& choice : choices_) output += choice.answer()->tokens.size();
  return {{"prompt_tokens", prompt},
          {"completion_tokens", output},
          {"total_tokens", prompt + output},
          {"prompt_tokens_details", {{"cached_tokens", cached}}}};
}

}  // namespace pd::server

#include "server/api_error.h"

#include <nlohmann/json.hpp>
#include <random>

#include "conversation/responder.h"

namespace pd::server {

ApiError refusal_for(const std::exception& error) {
  if (const auto* refusal = dynamic_cast<const ApiError*>(&error)) return *refusal;
  if (dynamic_cast<const Busy*>(&error)) return {429, error.what(), "", "queue_full"};
  if (dynamic_cast<const TooManyChoices*>(&error)) return {400, error.what(), "n"};
  if (const auto* excess = dynamic_cast<const PromptTooLong*>(&error)) {
    // Some clients know it only by OpenAI's words.
    return {400,
            fmt::format("{} (this model's maximum context length is {} tokens)", error.what(),
                        excess->limit),
            "", "context_length_exceeded"};
  }
  if (const auto* part = dynamic_cast<const ChatError*>(&error))
    return {400, error.what(), part->part};
  if (dynamic_cast<const Error*>(&error)) return {400, error.what()};
  if (dynamic_cast<const std::bad_alloc*>(&error)) return {503, "the server is out of memory"};
  return {500, "the server met an internal error"};
}

std::string json_text(const OrderedJson& value) {
  return value.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

HttpResponse json_response(const OrderedJson& value) { return {.body = json_text(value)}; }

OrderedJson error_json(const ApiError& error) {
  const auto or_null = [](const std::string& text) {
    return text.empty() ? OrderedJson() : OrderedJson(text);
  };
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  return {{"error",
           {{"message", error.what()},
            {"type", type},
            {"param", or_null(error.param)},
            {"code", or_null(error.code)}}}};
}

HttpResponse error_response(const ApiError& error) {
  HttpResponse response = {.status = error.status, .body = json_text(error_json(error))};
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 429 || error.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

std::string random_id(int length) {
  constexpr std::string_view kDigits =
      "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::random_device random;
  std::string id(length, ' ');
  for (char& digit : id) digit = kDigits[random() % kDigits.size()];
  return id;
}

}  // namespace pd::server

#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/reply_writer.h"
#include "server/request.h"
#include "server/response_store.h"

// OpenAI's Responses API.
namespace pd::server {

// A model sees every tool as a function with one name.
struct ToolOrigin {
  std::string name;
  std::string space;       // its namespace, if any
  bool is_custom = false;  // its input is free text, which the model writes as the argument `input`
};

// What a response needs to know of its request, beside the prompt.
struct ResponseContext {
  OrderedJson echoed;                       // the request's fields that a response repeats
  std::map<std::string, ToolOrigin> tools;  // by the name that the model sees
  std::optional<std::string> items;  // the conversation as a JSON array, if it is to be stored
};

// An item's id is a prefix such as "msg", "_", this many characters of its response's id, and its
// index.
inline constexpr int kResponseIdLength = 32;

// Throws Error for what cannot be honoured.
CompletionRequest read_responses_request(const Field& body, const ServedModel& model,
                                         ResponseStore& store, ResponseContext& context);

// All three references must outlive it.
std::unique_ptr<ReplyWriter> make_response_writer(const CompletionRequest& request,
                                                  const ServedModel& model, ResponseStore& store,
                                                  ResponseContext context);

}  // namespace pd::server

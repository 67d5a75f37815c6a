#pragma once

#include <memory>

#include "server/reply_writer.h"
#include "server/request.h"

// Anthropic's Messages API. The readers throw Error for what cannot be honoured.
namespace pd::server {

CompletionRequest read_messages_request(const Field& body, const ServedModel& model);
// The reply of /v1/messages/count_tokens.
OrderedJson count_message_tokens(const Field& body, const ServedModel& model);

// Both arguments must outlive it.
std::unique_ptr<ReplyWriter> make_message_writer(const CompletionRequest& request,
                                                 const ServedModel& model);
OrderedJson messages_error_json(const ApiError& error);

}  // namespace pd::server

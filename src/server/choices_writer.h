#pragma once

#include <memory>

#include "server/reply_writer.h"
#include "server/request.h"

namespace pd::server {

// For /v1/chat/completions and /v1/completions. Both arguments must outlive it.
std::unique_ptr<ReplyWriter> make_choices_writer(const CompletionRequest& request,
                                                 const ServedModel& model);

}  // namespace pd::server

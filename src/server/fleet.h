#pragma once

#include <string>

#include "server/kv_service.h"
#include "server/request.h"

// The `kv_transfer_params` convention, by which a router takes one request first to a prefill
// worker and then, with that worker's reply, to a decode worker.
namespace pd::server {

bool asks_for_prefill_only(const Field& body);

// Begins the first prompt and answers at once, so that the decode worker can pull each layer as it
// finishes. `authority` is the HOST:PORT by which the router reached us.
OrderedJson begin_prefill(const CompletionRequest& request, const ServedModel& model,
                          KvService& service, const std::string& authority);

// Where the request's KV is being computed, if it says so and that is one of the engine's peers.
// No other address is ever used.
std::optional<Handover> find_handover(const Field& body, const Engine& engine);

}  // namespace pd::server

#include "server/fleet.h"

#include <ctime>
#include <nlohmann/json.hpp>

#include "backends/remote/peer.h"
#include "scheduler/checkpoints.h"
#include "server/api_error.h"

namespace pd::server {

bool asks_for_prefill_only(const Field& body) {
  return body["kv_transfer_params"]["do_remote_decode"].flag_or(false);
}

OrderedJson begin_prefill(const CompletionRequest& request, const ServedModel& model,
                          KvService& service, const std::string& authority) {
  const std::vector<Token>& prompt = request.prompts.front().ids;
  const remote::Address address("http://" + authority);
  // The server that decodes gets the same request, and so will choose among the same places.
  const std::vector<int> places =
      checkpoint_places(static_cast<int>(prompt.size()), request.prompts.front().branch_points);
  const std::string handle =
      service.hold({prompt.begin(), prompt.end() - 1}, request.settings.cache_salt,
                   {places.begin(), places.end()});
  OrderedJson choice = {{"index", 0}, {"logprobs", nullptr}, {"finish_reason", "length"}};
  if (request.is_chat) {
    choice["message"] = {{"role", "assistant"}, {"content", ""}};
  } else {
    choice["text"] = "";
  }
  return {{"id", "prefill-" + random_id(24)},
          {"object", request.is_chat ? "chat.completion" : "text_completion"},
          {"created", std::time(nullptr)},
          {"model", model.name},
          {"choices", OrderedJson::array({choice})},
          {"usage",
           {{"prompt_tokens", prompt.size()},
            {"completion_tokens", 0},
            {"total_tokens", prompt.size()}}},
          {"kv_transfer_params",
           {{"do_remote_prefill", true},
            {"do_remote_decode", false},
            {"remote_engine_id", service.engine_id()},
            {"remote_request_id", handle},
            {"remote_host", address.host},
            {"remote_port", address.port},
            {"remote_num_tokens", prompt.size() - 1}}}};
}

std::optional<Handover> find_handover(const Field& body, const Engine& engine) {
  const Field params = body["kv_transfer_params"];
  if (!params["do_remote_prefill"].flag_or(false) || !params["remote_request_id"])
    return std::nullopt;
  const auto says = [&](const char* key, const OrderedJson& value) {
    return params[key] && params[key].json() == value;
  };
  // The id holds whatever name the router has for the worker, and the address across a restart.
  const NamedPeer* chosen = nullptr;
  for (const NamedPeer& candidate : engine.peers()) {
    const remote::Address& address = candidate.peer->address();
    const std::string id = candidate.peer->status().engine_id;
    if ((!id.empty() && says("remote_engine_id", id)) ||
        (!chosen && says("remote_host", address.host) && says("remote_port", address.port))) {
      chosen = &candidate;
    }
  }
  if (!chosen) return Handover{};
  const std::string handle = params["remote_request_id"].text(200);
  return Handover{chosen->name, chosen->peer->ticket(handle)};
}

}  // namespace pd::server

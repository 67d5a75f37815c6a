#include "server/server.h"

#include "server/completion.h"
#include "server/fleet.h"
#include "server/guard.h"
#include "server/page.h"
#include "server/responses.h"
#include "server/tokens.h"

namespace pd::server {
namespace {

OrderedJson model_json(const ServedModel& model) {
  return {{"id", model.name},
          {"object", "model"},
          {"created", 0},
          {"owned_by", "pd-engine"},
          {"max_model_len", model.llm.context()}};
}

}  // namespace

Server::Server(ServerOptions options)
    : options_(std::move(options)),
      http_(options_.host, options_.port, options_.max_connections,
            [this](const HttpRequest& request) { return respond(request); }) {}

Server::~Server() { state_ = State::kStopping; }

std::string Server::url() const {
  const bool v6 = options_.host.find(':') != std::string::npos;
  return fmt::format("http://{}:{}", v6 ? "[" + options_.host + "]" : options_.host, http_.port());
}

void Server::serve(Llm llm) {
  model_ = std::make_unique<ServedModel>(llm_.emplace(std::move(llm)), options_.model_name);
  Engine& engine = model_->engine;
  kv_service_ = std::make_unique<KvService>(
      engine.model(), engine.context(), engine.host_threads(),
      [&engine](Request request) { return engine.start(std::move(request)); }, options_.hold);
  state_ = State::kServing;
}

HttpResponse Server::respond(const HttpRequest& request) {
  // Counted before the state is read, so that a drain cannot miss it, and until its stream ends.
  ++under_way_;
  const std::shared_ptr<void> counted(nullptr, [this](void*) { --under_way_; });
  std::string origin;
  HttpResponse response;
  try {
    origin = check_origin(request, options_);
    response = request.method == "OPTIONS" ? preflight_response(request) : route(request);
  } catch (const std::exception& error) {
    response = error_response(refusal_for(error));
  }
  if (response.stream) {
    response.stream = [counted, stream = std::move(response.stream)](const HttpWrite& write) {
      stream(write);
    };
  }
  if (!origin.empty()) response.headers.emplace_back("Access-Control-Allow-Origin", origin);
  response.headers.emplace_back("Cache-Control", "no-store");
  response.headers.emplace_back("X-Content-Type-Options", "nosniff");
  metrics_.count_response(response.status);
  return response;
}

HttpResponse Server::route(const HttpRequest& request) {
  const std::string& path = request.path;
  if (std::optional<HttpResponse> file =
          request.method == "GET" ? page_response(path) : std::nullopt) {
    return std::move(*file);
  }
  if (path != "/health") check_key(request, options_);
  const State state = state_;
  if (state == State::kLoading) throw ApiError(503, "the model is still loading");
  if (state != State::kServing) throw ApiError(503, "the server is shutting down");

  const auto is = [&](const char* method, std::string_view route) {
    if (path == route && request.method != method) {
      throw ApiError(405, fmt::format("{} takes {} requests", route, method));
    }
    return path == route;
  };
  // Each use lies within one expression, which the body outlives.
  const auto body = [&] {
    OrderedJson parsed = parse_ordered_json(request.read_body(), "the body");
    Field(parsed).object();
    return parsed;
  };
  const ServedModel& model = *model_;
  if (is("GET", "/health")) return json_response({{"status", "ok"}});
  if (is("GET", "/metrics")) {
    return {.content_type = "text/plain; version=0.0.4",
            .body = metrics_.text(model_->engine, *kv_service_)};
  }
  if (is("GET", "/v1/models")) {
    return json_response({{"object", "list"}, {"data", OrderedJson::array({model_json(model)})}});
  }
  if (is("GET", "/v1/models/" + model.name)) return json_response(model_json(model));
  if (is("POST", "/tokenize")) return json_response(tokenize(Field(body()), model));
  if (is("POST", "/detokenize")) return json_response(detokenize(Field(body()), model));
  if (is("POST", "/v1/chat/completions")) return complete(Field(body()), true, request);
  if (is("POST", "/v1/completions")) return complete(Field(body()), false, request);
  if (is("GET", "/get_load")) {
    const SchedulerLoad load = model.engine.load();
    return json_response({{"load", load.running + load.waiting}});
  }
  if (is("POST", "/kv/pull")) return kv_service().pull(Field(body()), abandoned(request));
  if (is("POST", "/kv/release")) {
    kv_service().release(Field(body())["handle"].text());
    return json_response(OrderedJson::object());
  }
  throw ApiError(404, "there is no such route; the OpenAI API is under /v1");
}

HttpResponse Server::complete(const Field& body, bool chat, const HttpRequest& request) {
  // First, so that a refusal lets the prefill worker's KV go.
  std::optional<Handover> handover = find_handover(body, model_->engine);
  CompletionRequest completion =
      (chat ? read_chat_request : read_completion_request)(body, *model_);
  if (asks_for_prefill_only(body)) {
    return json_response(begin_prefill(completion, *model_, kv_service(), request.header("Host")));
  }
  completion.settings.handover = std::move(handover);
  const bool stream = completion.stream;
  const auto running =
      std::make_shared<Completion>(std::move(completion), *model_, metrics_, abandoned(request));
  if (!stream) return json_response(running->wait());
  return {.content_type = "text/event-stream",
          .stream = [running](const HttpWrite& write) { running->stream(write); },
          .headers = {{"X-Accel-Buffering", "no"}}};  // asks nginx to pass each event on
}

std::function<bool()> Server::abandoned(const HttpRequest& request) const {
  return [this, left = request.client_left] { return state_ == State::kStopping || left(); };
}

KvService& Server::kv_service() const {
  if (!options_.prefills_for_others) {
    throw ApiError(403, "this server has --role decode, and reads no prompts for others");
  }
  return *kv_service_;
}

}  // namespace pd::server

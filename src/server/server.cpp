#include "server/server.h"

#include "server/api_error.h"
#include "server/choices_writer.h"
#include "server/embeddings.h"
#include "server/fleet.h"
#include "server/guard.h"
#include "server/messages_api.h"
#include "server/page.h"
#include "server/responses_api.h"
#include "server/tokens.h"

namespace pd::server {
namespace {

constexpr std::string_view kStoredResponses = "/v1/responses/";
constexpr std::string_view kModels = "/v1/models/";
constexpr std::size_t kMaxModelNameBytes = 1024;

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

void Server::serve(PoolOptions models) {
  pool_ = std::make_unique<ModelPool>(std::move(models));
  state_ = State::kServing;
}

void Server::serve(std::string name, std::unique_ptr<Responder> responder) {
  only_model_ = std::make_shared<ServedModel>(std::move(name), std::move(responder));
  Engine& engine = only_model_->engine();
  kv_service_ = std::make_unique<KvService>(
      engine.model(), engine.context(), engine.host_threads(),
      [&engine](Request request) { return engine.start(std::move(request)); }, options_.hold);
  state_ = State::kServing;
}

HttpResponse Server::respond(const HttpRequest& request) {
  // Counted before the state is read, so that a drain cannot miss it, and until its stream ends.
  ++under_way_;
  const std::shared_ptr<void> counted(nullptr, [this](void*) { --under_way_; });
  // A response's id opens its conversation, so it stays out of the log.
  const auto log = std::make_shared<LogEntry>(
      options_.log, request.method,
      request.path.starts_with(kStoredResponses) ? kStoredResponses : request.path);
  std::string origin;
  HttpResponse response;
  try {
    origin = check_origin(request, options_);
    response = request.method == "OPTIONS" ? preflight_response(request) : route(request, log);
    log->set_status(response.status);
  } catch (const std::exception& error) {
    const ApiError refusal = refusal_for(error);
    response = error_response(refusal);
    if (request.path.starts_with("/v1/messages"))
      response.body = json_text(messages_error_json(refusal));
    // As in nginx's log, 499 is a client that did not wait for its answer.
    log->set_status(refusal.status == 503 && request.client_left() ? 499 : refusal.status);
    if (!refusal.param.empty()) log->add("refused for " + refusal.param);
    if (!refusal.code.empty()) log->add(refusal.code);
  }
  if (response.stream) {
    response.stream = [counted, log, stream = std::move(response.stream)](const HttpWrite& write) {
      stream(write);
    };
  }
  if (!origin.empty()) response.headers.emplace_back("Access-Control-Allow-Origin", origin);
  response.headers.emplace_back("Cache-Control", "no-store");
  response.headers.emplace_back("X-Content-Type-Options", "nosniff");
  metrics_.count_response(response.status);
  return response;
}

HttpResponse Server::route(const HttpRequest& request, const Log& log) {
  const std::string& path = request.path;
  if (std::optional<HttpResponse> file =
          request.method == "GET" ? page_response(path) : std::nullopt) {
    return std::move(*file);
  }
  if (path == "/health" || path == "/metrics" || path == "/get_load") log->set_routine();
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
  const auto body = [&] { return read_body(request, *log); };
  const auto reply_from = [&](OrderedJson (*make)(const Field&, const ServedModel&)) {
    const Body held = body();
    return json_response(make(Field(held.json), *held.model));
  };
  if (is("GET", "/health")) return health(*log);
  if (is("GET", "/metrics")) {
    return {.content_type = "text/plain; version=0.0.4",
            .body = metrics_.text(loaded_models(), kv_service_.get())};
  }
  if (is("GET", "/v1/models")) return json_response({{"object", "list"}, {"data", list_models()}});
  for (const OrderedJson& model : path.starts_with(kModels) ? list_models() : OrderedJson()) {
    if (is("GET", std::string(kModels) + model["id"].get<std::string>()))
      return json_response(model);
  }
  if (is("POST", "/tokenize")) return reply_from(tokenize);
  if (is("POST", "/detokenize")) return reply_from(detokenize);
  if (is("POST", "/v1/chat/completions")) return complete(true, body(), request, log);
  if (is("POST", "/v1/completions")) return complete(false, body(), request, log);
  if (is("POST", "/v1/messages")) return create_message(body(), request, log);
  if (is("POST", "/v1/messages/count_tokens")) return reply_from(count_message_tokens);
  if (is("POST", "/v1/responses")) return create_response(body(), request, log);
  if (is("POST", "/v1/embeddings")) {
    Body held = body();
    const EmbeddingRequest texts = read_embedding_request(Field(held.json), *held.model);
    const ModelLease model = std::exchange(held, {}).model;
    return {.body = embed(texts, *model, metrics_, *log, abandoned(request))};
  }
  if (path.starts_with(kStoredResponses))
    return stored_response(request, path.substr(kStoredResponses.size()));
  if (is("GET", "/get_load")) {
    const SchedulerLoad load = load_of(loaded_models());
    return json_response({{"load", load.running + load.waiting}});
  }
  if (is("POST", "/kv/pull")) return kv_service().pull(Field(body().json), abandoned(request), log);
  if (is("POST", "/kv/release")) {
    kv_service().release(Field(body().json)["handle"].text());
    return json_response(OrderedJson::object());
  }
  throw ApiError(404, "there is no such route; the APIs are under /v1");
}

Server::Body Server::read_body(const HttpRequest& request, LogEntry& log) {
  Body body = {.received = received_.enter(request.body_bytes, abandoned(request)),
               .model = only_model_};
  const std::string text = request.read_body();
  body.worked_on = worked_on_.enter(text.size(), abandoned(request));
  body.json = parse_ordered_json(text, "the body");
  Field(body.json).object();
  if (pool_) {
    const Field name = Field(body.json)["model"];
    body.model = pool_->acquire(name ? name.text(kMaxModelNameBytes) : "", abandoned(request));
    log.add(body.model->name);
  }
  return body;
}

std::vector<ModelLease> Server::loaded_models() const {
  return pool_ ? pool_->loaded() : std::vector{only_model_};
}

OrderedJson Server::list_models() const {
  const std::vector<ModelOffer> offers =
      pool_ ? pool_->offers() : std::vector<ModelOffer>{{only_model_->name}};
  const std::vector<ModelLease> loaded = loaded_models();
  OrderedJson list = OrderedJson::array();
  for (const ModelOffer& offer : offers) {
    const auto model = std::ranges::find(loaded, offer.name, &ServedModel::name);
    list.push_back({{"id", offer.name},
                    {"object", "model"},
                    {"created", 0},
                    {"owned_by", "pd-engine"},
                    {"loaded", model != loaded.end()}});
    if (model != loaded.end()) list.back()["max_model_len"] = (*model)->engine().context();
  }
  return list;
}

// It needs no key, so the cause, which may name a file, goes only to the log.
HttpResponse Server::health(LogEntry& log) {
  std::string trouble;
  for (const ModelLease& model : loaded_models()) trouble += model->responder->trouble();
  if (trouble.empty()) return json_response({{"status", "ok"}});
  log.add(trouble);
  throw ApiError(503,
                 "the model cannot answer: its device has failed, or its files have changed; the "
                 "server's log has the cause");
}

HttpResponse Server::complete(bool chat, Body body, const HttpRequest& request, const Log& log) {
  const ServedModel& model = *body.model;
  const Field fields(body.json);
  // First, so that a refusal lets the prefill worker's KV go.
  std::optional<Handover> handover = find_handover(fields, model.engine());
  CompletionRequest completion =
      (chat ? read_chat_request : read_completion_request)(fields, model);
  if (asks_for_prefill_only(fields)) {
    log->add(
        fmt::format("{} tokens in, for another machine", completion.prompts.front().ids.size()));
    return json_response(begin_prefill(completion, model, kv_service(), request.header("Host")));
  }
  completion.settings.handover = std::exchange(handover, {});
  const auto make_writer = [&](const CompletionRequest& kept) {
    return make_choices_writer(kept, model);
  };
  return answer(std::move(completion), std::move(body), make_writer, request, log);
}

HttpResponse Server::create_message(Body body, const HttpRequest& request, const Log& log) {
  const ServedModel& model = *body.model;
  CompletionRequest completion = read_messages_request(Field(body.json), model);
  const auto make_writer = [&](const CompletionRequest& kept) {
    return make_message_writer(kept, model);
  };
  return answer(std::move(completion), std::move(body), make_writer, request, log);
}

HttpResponse Server::create_response(Body body, const HttpRequest& request, const Log& log) {
  const ServedModel& model = *body.model;
  ResponseContext context;
  CompletionRequest completion =
      read_responses_request(Field(body.json), model, responses_, context);
  const auto make_writer = [&](const CompletionRequest& kept) {
    return make_response_writer(kept, model, responses_, std::move(context));
  };
  return answer(std::move(completion), std::move(body), make_writer, request, log);
}

HttpResponse Server::stored_response(const HttpRequest& request, const std::string& id) {
  if (request.method == "DELETE" && responses_.erase(id))
    return json_response({{"id", id}, {"object", "response"}, {"deleted", true}});
  if (const auto stored = request.method == "GET" ? responses_.find(id) : nullptr)
    return {.body = stored->response};
  throw ApiError(404, "no such response is stored here");
}

HttpResponse Server::answer(CompletionRequest completion, Body body, const MakeWriter& make_writer,
                            const HttpRequest& request, const Log& log) {
  const ModelLease model = std::exchange(body, {}).model;  // the rest makes way for other bodies
  const bool stream = completion.stream;
  const bool may_be_huge = completion.top_logprobs.has_value();
  const auto running = std::make_shared<Completion>(std::move(completion), model, make_writer,
                                                    metrics_, log, abandoned(request));
  if (stream) {
    return {.content_type = "text/event-stream",
            .stream = [running](const HttpWrite& write) { running->stream(write); },
            .headers = {{"X-Accel-Buffering", "no"}}};  // asks nginx to pass each event on
  }
  running->wait();
  HttpResponse response;
  if (may_be_huge) {
    response.stream = [running](const HttpWrite& write) {
      running->write([&](std::string_view piece) {
        if (!write(piece)) fail("the client has left");
      });
    };
  } else {
    running->write([&](std::string_view piece) { response.body += piece; });
  }
  return response;
}

std::function<bool()> Server::abandoned(const HttpRequest& request) const {
  return [this, left = request.client_left] { return state_ == State::kStopping || left(); };
}

KvService& Server::kv_service() const {
  if (pool_) throw ApiError(403, "this server has several models, and reads no prompts for others");
  if (!options_.prefills_for_others) {
    throw ApiError(403, "this server has --role decode, and reads no prompts for others");
  }
  return *kv_service_;
}

}  // namespace pd::server

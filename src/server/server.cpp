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

OrderedJson model_json(const ServedModel& model) {
  return {{"id", model.name},
          {"object", "model"},
          {"created", 0},
          {"owned_by", "pd-engine"},
          {"max_model_len", model.engine().context()}};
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

void Server::serve(std::unique_ptr<Responder> responder) {
  // A missing tokenizer or an unreadable template should show now.
  responder->prompter().tokenizer();
  responder->prompter().has_chat_template();
  model_ = {options_.model_name, std::move(responder)};
  Engine& engine = model_.engine();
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
  // Each use lies within one expression, which the body outlives.
  const auto body = [&] { return read_body(request); };
  const ServedModel& model = model_;
  if (is("GET", "/health")) return health(*log);
  if (is("GET", "/metrics")) {
    return {.content_type = "text/plain; version=0.0.4",
            .body = metrics_.text(model.engine(), *kv_service_)};
  }
  if (is("GET", "/v1/models")) {
    return json_response({{"object", "list"}, {"data", OrderedJson::array({model_json(model)})}});
  }
  if (is("GET", "/v1/models/" + model.name)) return json_response(model_json(model));
  if (is("POST", "/tokenize")) return json_response(tokenize(Field(body().json), model));
  if (is("POST", "/detokenize")) return json_response(detokenize(Field(body().json), model));
  if (is("POST", "/v1/chat/completions")) return complete(true, request, log);
  if (is("POST", "/v1/completions")) return complete(false, request, log);
  if (is("POST", "/v1/messages")) return create_message(request, log);
  if (is("POST", "/v1/messages/count_tokens"))
    return json_response(count_message_tokens(Field(body().json), model));
  if (is("POST", "/v1/responses")) return create_response(request, log);
  if (is("POST", "/v1/embeddings")) {
    const EmbeddingRequest texts = read_embedding_request(Field(body().json), model);
    return {.body = embed(texts, model, metrics_, *log, abandoned(request))};
  }
  if (path.starts_with(kStoredResponses))
    return stored_response(request, path.substr(kStoredResponses.size()));
  if (is("GET", "/get_load")) {
    const SchedulerLoad load = model.engine().load();
    return json_response({{"load", load.running + load.waiting}});
  }
  if (is("POST", "/kv/pull")) return kv_service().pull(Field(body().json), abandoned(request), log);
  if (is("POST", "/kv/release")) {
    kv_service().release(Field(body().json)["handle"].text());
    return json_response(OrderedJson::object());
  }
  throw ApiError(404, "there is no such route; the APIs are under /v1");
}

Server::Body Server::read_body(const HttpRequest& request) {
  Body body = {received_.enter(request.body_bytes, abandoned(request))};
  const std::string text = request.read_body();
  body.worked_on = worked_on_.enter(text.size(), abandoned(request));
  body.json = parse_ordered_json(text, "the body");
  Field(body.json).object();
  return body;
}

// It needs no key, so the cause, which may name a file, goes only to the log.
HttpResponse Server::health(LogEntry& log) {
  const std::string trouble = model_.responder->trouble();
  if (trouble.empty()) return json_response({{"status", "ok"}});
  log.add(trouble);
  throw ApiError(503,
                 "the model cannot answer: its device has failed, or its files have changed; the "
                 "server's log has the cause");
}

HttpResponse Server::complete(bool chat, const HttpRequest& request, const Log& log) {
  CompletionRequest completion;
  {
    const Body held = read_body(request);
    const Field body(held.json);
    // First, so that a refusal lets the prefill worker's KV go.
    std::optional<Handover> handover = find_handover(body, model_.engine());
    completion = (chat ? read_chat_request : read_completion_request)(body, model_);
    if (asks_for_prefill_only(body)) {
      log->add(
          fmt::format("{} tokens in, for another machine", completion.prompts.front().ids.size()));
      return json_response(begin_prefill(completion, model_, kv_service(), request.header("Host")));
    }
    completion.settings.handover = std::move(handover);
  }
  const auto make_writer = [&](const CompletionRequest& kept) {
    return make_choices_writer(kept, model_);
  };
  return answer(std::move(completion), make_writer, request, log);
}

HttpResponse Server::create_message(const HttpRequest& request, const Log& log) {
  CompletionRequest completion = read_messages_request(Field(read_body(request).json), model_);
  const auto make_writer = [&](const CompletionRequest& kept) {
    return make_message_writer(kept, model_);
  };
  return answer(std::move(completion), make_writer, request, log);
}

HttpResponse Server::create_response(const HttpRequest& request, const Log& log) {
  ResponseContext context;
  CompletionRequest completion =
      read_responses_request(Field(read_body(request).json), model_, responses_, context);
  const auto make_writer = [&](const CompletionRequest& kept) {
    return make_response_writer(kept, model_, responses_, std::move(context));
  };
  return answer(std::move(completion), make_writer, request, log);
}

HttpResponse Server::stored_response(const HttpRequest& request, const std::string& id) {
  if (request.method == "DELETE" && responses_.erase(id))
    return json_response({{"id", id}, {"object", "response"}, {"deleted", true}});
  if (const auto stored = request.method == "GET" ? responses_.find(id) : nullptr)
    return {.body = stored->response};
  throw ApiError(404, "no such response is stored here");
}

HttpResponse Server::answer(CompletionRequest completion, const MakeWriter& make_writer,
                            const HttpRequest& request, const Log& log) {
  const bool stream = completion.stream;
  const bool may_be_huge = completion.top_logprobs.has_value();
  const auto running = std::make_shared<Completion>(std::move(completion), model_, make_writer,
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
  if (!options_.prefills_for_others) {
    throw ApiError(403, "this server has --role decode, and reads no prompts for others");
  }
  return *kv_service_;
}

}  // namespace pd::server

#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "server/byte_gate.h"
#include "server/completion.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/model_pool.h"
#include "server/options.h"
#include "server/request_log.h"
#include "server/response_store.h"
#include "server/served_model.h"

namespace pd::server {

class KvService;

// OpenAI's and Anthropic's APIs over one model or several; see docs/server.md. One thread calls it,
// and it answers on threads of its own.
class Server {
 public:
  // Takes the port, or throws Error. Until it has a model, it answers 503.
  explicit Server(ServerOptions options);
  ~Server();  // Cancels the answers that are left.

  int port() const { return http_.port(); }
  std::string url() const;

  // Call one of these, once. The first throws Error if the model cannot be served.
  void serve(std::string name, std::unique_ptr<Responder> responder);
  void serve(PoolOptions models);

  // From now on new requests get 503, while those under way go on.
  void drain() { state_ = State::kDraining; }
  int requests_under_way() const { return under_way_; }

 private:
  enum class State { kLoading, kServing, kDraining, kStopping };

  // A request's JSON, and its share of what may be worked on at once.
  struct Body {
    std::shared_ptr<void> received;
    std::shared_ptr<void> worked_on;
    OrderedJson json;
    ModelLease model;  // that it asks for
  };
  using Log = std::shared_ptr<LogEntry>;

  HttpResponse respond(const HttpRequest& request);
  HttpResponse route(const HttpRequest& request, const Log& log);
  Body read_body(const HttpRequest& request, LogEntry& log);
  std::vector<ModelLease> loaded_models() const;
  OrderedJson list_models() const;
  HttpResponse health(LogEntry& log);
  HttpResponse complete(bool chat, Body body, const HttpRequest& request, const Log& log);
  HttpResponse create_message(Body body, const HttpRequest& request, const Log& log);
  HttpResponse create_response(Body body, const HttpRequest& request, const Log& log);
  HttpResponse stored_response(const HttpRequest& request, const std::string& id);
  HttpResponse answer(CompletionRequest completion, Body body, const MakeWriter& make_writer,
                      const HttpRequest& request, const Log& log);
  std::function<bool()> abandoned(const HttpRequest& request) const;
  KvService& kv_service() const;

  ServerOptions options_;
  std::atomic<State> state_ = State::kLoading;
  std::atomic<int> under_way_ = 0;
  Metrics metrics_;
  // Parsing and tokenizing take many times a body's size.
  ByteGate received_{16 * kMaxBodyBytes};
  ByteGate worked_on_{kMaxBodyBytes + kMaxBodyBytes / 2};
  ResponseStore responses_{256 << 20};
  ModelLease only_model_;  // with kv_service_; or else there is a pool
  std::unique_ptr<KvService> kv_service_;
  std::unique_ptr<ModelPool> pool_;
  HttpServer http_;  // last, so that its threads end before the rest goes
};

}  // namespace pd::server

#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "pd/llm.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/options.h"

namespace pd::server {

class Field;
class KvService;
class ServedModel;

// The OpenAI API over one model; see docs/server.md. One thread calls it, and it answers on
// threads of its own.
class Server {
 public:
  // Takes the port, or throws Error. Until it has a model, it answers 503.
  explicit Server(ServerOptions options);
  ~Server();  // Cancels the answers that are left.

  int port() const { return http_.port(); }
  std::string url() const;

  // Call it once. Throws Error if the model cannot be served.
  void serve(Llm llm);

  // From now on new requests get 503, while those under way go on.
  void drain() { state_ = State::kDraining; }
  int requests_under_way() const { return under_way_; }

 private:
  enum class State { kLoading, kServing, kDraining, kStopping };

  HttpResponse respond(const HttpRequest& request);
  HttpResponse route(const HttpRequest& request);
  HttpResponse complete(const Field& body, bool chat, const HttpRequest& request);
  std::function<bool()> abandoned(const HttpRequest& request) const;
  KvService& kv_service() const;

  ServerOptions options_;
  std::atomic<State> state_ = State::kLoading;
  std::atomic<int> under_way_ = 0;
  Metrics metrics_;
  std::optional<Llm> llm_;
  std::unique_ptr<const ServedModel> model_;
  std::unique_ptr<KvService> kv_service_;
  HttpServer http_;  // last, so that its threads end before the rest goes
};

}  // namespace pd::server

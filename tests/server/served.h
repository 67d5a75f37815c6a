#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "server/client.h"
#include "server/server.h"
#include "support/support.h"

namespace pd::test {

inline constexpr Token kEos = 3;

// Changes that make a ByteModel one that cannot go back to just any position.
inline constexpr std::array kStatefulModels = {"hybrid", "windows"};
Json stateful_config(std::string_view name);

// A folder with a tiny model whose tokens are bytes, and a template that has Qwen's tool calls.
class ByteModel {
 public:
  explicit ByteModel(const Json& changes = Json::object());
  EngineOptions options() const;

 private:
  TempDir folder_;
};

// A server of such a model, on a free port.
class Served {
 public:
  using Change = std::function<void(EngineOptions&, server::ServerOptions&)>;
  explicit Served(const Change& change = [](auto&, auto&) {}, const Json& config = Json::object());

  server::Server& server() { return *server_; }
  int port() const { return server_->port(); }

  Reply get(std::string_view path, std::string_view headers = {}) const;
  Reply post(std::string_view path, const Json& body, std::string_view headers = {}) const;
  // Bodies get a short prompt, a few tokens and no sampling unless they say otherwise.
  static Json with_defaults(const Json& body);
  Reply chat(const Json& body) const { return post("/v1/chat/completions", with_defaults(body)); }
  Reply complete(const Json& body) const { return post("/v1/completions", with_defaults(body)); }

  double metric(const std::string& name) const;
  // Fails the test if the metric does not come to `value` within a minute.
  void await_metric(const std::string& name, double value) const;

 private:
  ByteModel model_;
  std::unique_ptr<server::Server> server_;
  std::string authorization_;
};

// The strings at `pointer` in a stream's events, one after another.
std::string joined(const std::vector<Json>& events, const char* pointer);

}  // namespace pd::test

#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace pd::server {

// On the KV that waits to be sent to other machines.
struct HoldLimits {
  std::optional<std::size_t> bytes;  // by default, a quarter of the free memory
  std::chrono::milliseconds time = std::chrono::minutes(1);  // until a handle is pulled
};

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0 for any free one
  std::string api_key;
  std::vector<std::string> allowed_origins;  // such as "https://example.org", or "*"
  bool prefills_for_others = true;
  HoldLimits hold;
  int max_connections = 1024;
  // Gets a line for each request and each fallback, from any thread. It must not throw or wait.
  std::function<void(const std::string& line)> log = [](const std::string&) {};
};

}  // namespace pd::server

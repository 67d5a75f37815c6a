#include <fmt/chrono.h>
#include <poll.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "cli/commands.h"
#include "cli/interrupts.h"
#include "cli/report.h"
#include "server/guard.h"
#include "server/server.h"

namespace pd::cli {
namespace {

void nap() { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }

// Stamps each line with the time. A full pipe that nobody reads loses lines, and holds no request
// up.
class ServerLog {
 public:
  explicit ServerLog(Console& console) : console_(console) {}

  void write(const std::string& line) {
    const std::lock_guard lock(mutex_);
    pollfd error = {STDERR_FILENO, POLLOUT};
    if (::poll(&error, 1, 0) != 1) {
      ++lost_;
      return;
    }
    const std::time_t now = std::time(nullptr);
    std::tm local = {};
    ::localtime_r(&now, &local);
    const int lost = std::exchange(lost_, 0);
    console_.info(fmt::format("{:%F %T} {}{}", local, line,
                              lost == 0 ? "" : fmt::format(" ({} lines were lost)", lost)));
  }

 private:
  Console& console_;
  std::mutex mutex_;
  int lost_ = 0;
};

// A hub id as it is, and a path without the folders that lead to it.
std::string name_for_clients(const std::string& model) {
  std::error_code missing;
  const std::filesystem::path path = std::filesystem::canonical(model, missing);
  if (missing) return model;
  const std::filesystem::path given = std::filesystem::path(model).filename();
  return given.empty() || given == "." || given == ".." ? path.filename() : given;
}

}  // namespace

int serve_command(const Arguments& arguments, Console& console) {
  server::ServerOptions options = arguments.server;
  options.model_name = name_for_clients(arguments.engine.model);
  options.max_connections += arguments.engine.limits.waiting;
  ServerLog log(console);
  options.log = [&log](const std::string& line) { log.write(line); };
  server::Server server(options);
  if (options.api_key.empty() && !server::is_loopback(options.host)) {
    console.warn("anyone who can reach this address can use the model; set --api-key");
  }
  auto responder = std::make_unique<Responder>(arguments.engine);
  Engine& engine = responder->engine();
  // A device's first prompt loads its kernels and pages its weights in. No client should wait for
  // that, or find it in the cache.
  engine.start({.prompt = std::vector<Token>(std::min(17, engine.context())), .max_tokens = 1})
      ->wait();
  const std::string where =
      fmt::format("prefill on {}, decode on {}, a context of {} tokens", engine.prefill_device(),
                  engine.decode_device(), engine.context());

  const Interrupts terminate(SIGTERM);
  const Interrupts interrupt(SIGINT);
  server.serve(std::move(responder));
  console.info(fmt::format("serving {} at {} ({})", options.model_name, server.url(), where));
  if (arguments.json) print_json({{"url", server.url()}, {"model", options.model_name}}, console);
  while (!Interrupts::seen()) nap();

  server.drain();
  if (const int left = server.requests_under_way(); left > 0) {
    log.write(
        fmt::format("finishing {} request{}; a second signal cancels", left, left == 1 ? "" : "s"));
  }
  while (server.requests_under_way() > 0 && Interrupts::count() < 2) nap();
  return Interrupts::count() < 2 ? 0 : 130;
}

}  // namespace pd::cli

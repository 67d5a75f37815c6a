#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "cli/commands.h"
#include "cli/interrupts.h"
#include "cli/report.h"
#include "engine/devices.h"
#include "engine/downloads.h"
#include "engine/saved_prompts.h"
#include "model/hub/model_name.h"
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

// Downloads those that are missing.
std::vector<server::ModelOffer> named_offers(const Arguments& arguments) {
  std::vector<server::ModelOffer> offers;
  for (const std::string& given : arguments.models) {
    EngineOptions options = arguments.engine;
    options.model = full_model_name(given, options.hub());
    const std::string name = name_for_clients(options.model);
    if (std::ranges::count(offers, name, &server::ModelOffer::name) > 0)
      fail<UsageError>("two of the models are called {}; leave one out, or rename it", name);
    offers.push_back({name, std::filesystem::absolute(find_files(options))});
    read_config(offers.back().path);
  }
  return offers;
}

// Looks again at each call, so that `pull` and `rm` need no restart.
class DownloadedOffers {
 public:
  explicit DownloadedOffers(HubSettings settings) : settings_(std::move(settings)) {}

  std::vector<server::ModelOffer> operator()() {
    std::vector<server::ModelOffer> offers;
    for (const StoredModel& model : stored_models(settings_)) {
      const auto [runs, is_new] = runs_.try_emplace(model.path);
      if (is_new) runs->second = obstacle_to(model).empty();
      if (runs->second) offers.push_back({model.name, model.path});
    }
    return offers;
  }

 private:
  HubSettings settings_;
  std::map<std::filesystem::path, bool> runs_;
};

server::PoolOptions pool_options(const Arguments& arguments, ServerLog& log) {
  check_device_names(arguments.engine);
  check_cache_dir(arguments.engine);
  server::PoolOptions pool = {DownloadedOffers(arguments.engine.hub()), arguments.engine,
                              arguments.memory};
  if (!arguments.models.empty()) pool.offers = [all = named_offers(arguments)] { return all; };
  if (pool.offers().empty())
    fail("no model has been downloaded; name one, or get one with `pd-engine pull MODEL`");
  pool.engine.info = [&log](const std::string& line) { log.write(line); };
  pool.engine.warn = [&log](const std::string& line) { log.write("warning: " + line); };
  return pool;
}

std::unique_ptr<Responder> load_alone(EngineOptions options, std::optional<std::size_t> memory) {
  const auto open = std::make_shared<OpenModel>(options);
  if (memory) options = MemoryBudget(memory, true).fit(options, *open->model).options;
  auto responder = std::make_unique<Responder>(open, options);
  responder->engine().warm_up();
  return responder;
}

}  // namespace

int serve_command(const Arguments& arguments, Console& console) {
  server::ServerOptions options = arguments.server;
  options.max_connections += arguments.engine.limits.waiting;
  ServerLog log(console);
  options.log = [&log](const std::string& line) { log.write(line); };
  server::Server server(options);
  if (options.api_key.empty() && !server::is_loopback(options.host)) {
    console.warn("anyone who can reach this address can use the model; set --api-key");
  }

  std::vector<std::string> names;
  std::unique_ptr<Responder> only;
  server::PoolOptions pool;
  if (arguments.models.size() == 1) {
    EngineOptions engine = arguments.engine;
    engine.model = full_model_name(arguments.models.front(), engine.hub());
    names = {name_for_clients(engine.model)};
    only = load_alone(engine, arguments.memory);
  } else {
    pool = pool_options(arguments, log);
    for (const server::ModelOffer& offer : pool.offers()) names.push_back(offer.name);
  }
  const std::string how = only ? only->engine().summary() : "each is loaded when it is asked for";

  const Interrupts terminate(SIGTERM);
  const Interrupts interrupt(SIGINT);
  only ? server.serve(names.front(), std::move(only)) : server.serve(std::move(pool));
  console.info(fmt::format("serving {} at {} ({})", fmt::join(names, ", "), server.url(), how));
  if (arguments.json) {
    print_json(
        {{"url", server.url()}, {"model", names.empty() ? "" : names.front()}, {"models", names}},
        console);
  }
  while (!Interrupts::seen()) nap();

  server.drain();
  if (const int left = server.requests_under_way(); left > 0) {
    log.write(fmt::format("finishing {}; a second signal cancels", count_text(left, "request")));
  }
  while (server.requests_under_way() > 0 && Interrupts::count() < 2) nap();
  return Interrupts::count() < 2 ? 0 : 130;
}

}  // namespace pd::cli

#include "conformance/loopback_worker.h"

#include <nlohmann/json.hpp>

#include "backends/remote/remote.h"
#include "server/api_error.h"
#include "server/kv_service.h"
#include "support/answers.h"

namespace pd::test {
namespace {

struct RunningWorker {
  RunningWorker(const Backend& device, std::shared_ptr<const Model> shared)
      : model(std::move(shared)),
        scheduler(scheduler_of(
            model->spec, {0}, {},
            std::make_unique<Worker>(
                "worker",
                [&] { return device.load(model, {.kv_bytes = 64 << 20, .step_tokens = 48}); }))),
        service(*model, scheduler.context(), 0,
                [this](Request request) {
                  return std::make_unique<Generation>(scheduler, std::move(request));
                },
                {}),
        http("127.0.0.1", 0, 100, [this](const server::HttpRequest& request) {
          try {
            const OrderedJson body = parse_ordered_json(request.read_body(), "the body");
            return service.pull(server::Field(body), request.client_left);
          } catch (const Error& error) {
            return server::error_response(server::refusal_for(error));
          }
        }) {}

  std::shared_ptr<const Model> model;
  Scheduler scheduler;
  server::KvService service;
  server::HttpServer http;
};

class LoopbackWorker : public Backend {
 public:
  LoopbackWorker(std::shared_ptr<const Backend> device, PeerOptions options)
      : device_(std::move(device)), options_(std::move(options)) {}

  std::string name() const override { return "remote"; }
  bool uses_host_threads() const override { return false; }
  Features features() const override { return device_->features(); }
  bool decodes() const override { return false; }
  std::vector<DeviceInfo> devices() const override { return device_->devices(); }

  // The runner keeps its model, and through it the worker.
  std::unique_ptr<Runner> load(std::shared_ptr<const Model> model,
                               const RunnerOptions& options) const override {
    const auto worker = std::make_shared<RunningWorker>(*device_, model);
    const std::string url = fmt::format("http://127.0.0.1:{}", worker->http.port());
    return make_remote_backend(std::make_shared<remote::Peer>(url, options_))
        ->load({worker, model.get()}, options);
  }

 private:
  std::shared_ptr<const Backend> device_;
  PeerOptions options_;
};

}  // namespace

std::shared_ptr<const Backend> make_loopback_worker(std::shared_ptr<const Backend> device,
                                                    const PeerOptions& options) {
  return std::make_shared<LoopbackWorker>(std::move(device), options);
}

}  // namespace pd::test

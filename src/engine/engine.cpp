#include "engine/engine.h"

#include "backends/remote/peer.h"
#include "base/error.h"
#include "engine/devices.h"

namespace pd {
namespace {

std::filesystem::path find_files(const EngineOptions& options) {
  check_device_names(options);
  return find_model(options.model, options.weights.random ? ModelFiles::kConfig : ModelFiles::kAll,
                    HubSettings::from_environment(), options.on_download);
}

}  // namespace

OpenModel::OpenModel(const EngineOptions& options)
    : path(find_files(options)),
      config(read_config(path)),
      model(load_model(path, config, options.weights)),
      text(path, options) {}

void OpenModel::check_tokens(std::span<const Token> tokens) const {
  for (const Token token : tokens) {
    if (token < 0 || token >= config.spec.vocab) {
      fail("token id {} is outside the model's vocabulary of {}; use ids from its own tokenizer",
           token, config.spec.vocab);
    }
  }
}

Engine::Engine(const EngineOptions& options)
    : Engine(std::make_shared<OpenModel>(options), options) {}

Engine::Engine(std::shared_ptr<OpenModel> open, const EngineOptions& options)
    : open_(std::move(open)) {
  const ModelSpec& spec = open_->config.spec;
  if (options.context > spec.context) {
    options.warn(fmt::format("the model was made for {} tokens; beyond that its answers get worse",
                             spec.context));
  }
  const Placements placements = place(options, model());
  const auto start_worker = [&](const Placement& placement) {
    auto worker =
        std::make_unique<Worker>(placement.name, [&] { return placement.load(open_->model); });
    if (placement.peer) {
      peers_.push_back({placement.name, placement.peer});
      if (const std::string trouble = placement.peer->status().trouble; !trouble.empty()) {
        options.warn(fmt::format("{} will be used once it answers ({})", placement.name, trouble));
      }
    }
    return worker;
  };
  std::unique_ptr<Worker> decode = start_worker(placements.decode);
  if (decode->capacity().context < options.context) {
    fail("{} has memory for a context of {} tokens, not {}; lower --context", decode->name(),
         decode->capacity().context, options.context);
  }
  std::unique_ptr<Worker> prefill =
      placements.prefill ? start_worker(*placements.prefill) : nullptr;
  decode_device_ = decode->name();
  prefill_device_ = prefill ? prefill->name() : decode_device_;
  SchedulerLimits limits = options.limits;
  limits.position_bytes = spec.position_bytes();
  std::vector<std::unique_ptr<Worker>> peers;
  peers.reserve(placements.peers.size());
  for (const Placement& peer : placements.peers) peers.push_back(start_worker(peer));
  scheduler_ = std::make_unique<Scheduler>(spec.layers, std::move(decode), std::move(prefill),
                                           limits, std::move(peers));
}

Request Engine::default_request() {
  const GenerationDefaults& defaults = open_->config.generation;
  Request request = {.sampling = {.repeat_penalty = defaults.repeat_penalty,
                                  .temperature = defaults.temperature,
                                  .top_k = defaults.top_k,
                                  .top_p = defaults.top_p,
                                  .min_p = defaults.min_p},
                     .eos = defaults.eos};
  if (text().has_tokenizer()) {
    if (const std::optional<Token> eos = text().tokenizer().eos()) request.eos.push_back(*eos);
  }
  return request;
}

std::unique_ptr<Generation> Engine::start(Request request) {
  open_->check_tokens(request.prompt);
  for (const LogitBias& bias : request.biases) open_->check_tokens({&bias.id, 1});
  return std::make_unique<Generation>(*scheduler_, std::move(request));
}

}  // namespace pd

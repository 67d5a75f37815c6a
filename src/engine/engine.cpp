#include "engine/engine.h"

#include "base/error.h"
#include "engine/device_set.h"
#include "engine/drafters.h"
#include "engine/end_tokens.h"
#include "engine/saved_prompts.h"
#include "engine/tokenizer_check.h"
#include "engine/trace_file.h"
#include "engine/trace_log.h"

namespace pd {

std::filesystem::path find_files(const EngineOptions& options, bool needs_text) {
  check_device_names(options);
  if (!options.trace.empty()) check_trace_file(options.trace);
  check_cache_dir(options);
  const bool reads_text = needs_text && !options.weights.random;
  return find_model(options.model, options.weights.random ? ModelFiles::kConfig : ModelFiles::kAll,
                    options.hub(), options.on_download,
                    reads_text ? tokenizer_check() : TextCheck());
}

void require_head(const ModelSpec& spec) {
  if (spec.embeds)
    fail("this is an embedding model, which predicts no text; serve it, and use /v1/embeddings");
}

OpenModel::OpenModel(const EngineOptions& options, bool needs_text)
    : path(find_files(options, needs_text)), config(read_config(path)), text(path, options) {
  // Before the weights, which can take so long that the folder is replaced meanwhile.
  if (needs_text && text.has_tokenizer()) text.tokenizer();
  config.fit_context(options.context);
  config.spec.kv_type = options.kv;
  WeightOptions weights = options.weights;
  if (options.draft == "auto") weights.prediction_head = WeightOptions::Head::kIfSound;
  if (options.draft == "mtp") weights.prediction_head = WeightOptions::Head::kWanted;
  model = load_model(path, config, weights, options.thread_count());
}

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
  if (!options.trace.empty()) trace_ = std::make_unique<TraceLog>(options.trace, options.warn);
  // Before the devices, which may give back the pages that this reads.
  const saved::Options saving = saving_for(*open_->model, options);
  device_set_ = std::make_unique<DeviceSet>(open_->model, options);
  DeviceSet::Loaded loaded = device_set_->take_workers();
  const Placements& placements = device_set_->placements();
  decode_device_ = placements.devices.front().name;
  const bool chooses = placements.readers.empty() && loaded.workers.size() > 1;
  prefill_device_ = chooses ? "auto" : placements.reader_names();
  for (const Placement& device : placements.devices) {
    if (device.peer) peers_.push_back({device.name, device.peer});
  }
  for (const int reader : placements.readers)
    host_threads_ += placements.devices[reader].host_threads();
  if (placements.readers.empty() && !chooses)
    host_threads_ = placements.devices.front().host_threads();

  Drafters drafters =
      load_drafters(*open_, options, placements.devices.front(), *loaded.workers.front());
  scheduler_ = std::make_unique<Scheduler>(
      std::move(loaded.workers), std::move(loaded.planner), options.limits,
      [model = open_->model] { model->check_files(); }, std::move(drafters), saving);
}

Engine::~Engine() = default;

std::string Engine::summary() const {
  return fmt::format("prefill on {}, decode on {}, a context of {} tokens", prefill_device_,
                     decode_device_, context());
}

void Engine::warm_up() {
  start({.prompt = std::vector<Token>(std::min(17, context())), .max_tokens = 1})->wait();
}

Request Engine::default_request() {
  const GenerationDefaults& defaults = open_->config.generation;
  Request request = {.sampling = {.repeat_penalty = defaults.repeat_penalty,
                                  .temperature = defaults.temperature,
                                  .top_k = defaults.top_k,
                                  .top_p = defaults.top_p,
                                  .min_p = defaults.min_p},
                     .eos = defaults.eos};
  if (text().has_tokenizer()) request.eos = end_tokens(defaults.eos, text().tokenizer());
  constexpr float kNever = -1e9;  // a bias must be finite
  for (const Token token : defaults.suppressed) {
    if (token < model().spec.vocab) request.biases.push_back({token, kNever});
  }
  return request;
}

std::unique_ptr<Generation> Engine::start(Request request) {
  if (request.max_tokens > 1) require_head(model().spec);
  open_->check_tokens(request.prompt);
  for (const LogitBias& bias : request.biases) open_->check_tokens({&bias.id, 1});
  request.times_answer = trace_ != nullptr;
  return std::make_unique<Generation>(*scheduler_, std::move(request), trace_.get());
}

}  // namespace pd

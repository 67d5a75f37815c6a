#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "engine/generation.h"
#include "engine/model_text.h"
#include "engine/options.h"
#include "model/model.h"
#include "scheduler/scheduler.h"

namespace pd {
namespace remote {
class Peer;
}
class DeviceSet;
class TraceLog;

// Throws Error for an embedding model.
void require_head(const ModelSpec& spec);

// Where the model's files are, after any download. Throws Error. With `needs_text`, a model whose
// tokenizer we cannot read is not downloaded.
std::filesystem::path find_files(const EngineOptions& options, bool needs_text = true);

// A model's files, found or downloaded and read, but not yet on a device.
struct OpenModel {
  explicit OpenModel(const EngineOptions& options, bool needs_text = true);  // as find_files

  std::filesystem::path path;  // a folder or a GGUF file
  Config config;
  ModelText text;
  std::shared_ptr<const Model> model;

  // Throws Error for an id that the model has no embedding for.
  void check_tokens(std::span<const Token> tokens) const;
};

struct NamedPeer {
  std::string name;  // of its device
  std::shared_ptr<const remote::Peer> peer;
};

// A model loaded on its devices. start and the const functions may be called from any thread, the
// rest from one.
class Engine {
 public:
  // Both throw Error. Engines on different devices may share one OpenModel.
  explicit Engine(const EngineOptions& options);
  Engine(std::shared_ptr<OpenModel> open, const EngineOptions& options);
  ~Engine();

  const Model& model() const { return *open_->model; }
  const Config& config() const { return open_->config; }
  void check_tokens(std::span<const Token> tokens) const { open_->check_tokens(tokens); }
  ModelText& text() { return open_->text; }
  // As it was named. For `auto`, that word, or the decoder if nothing else is worth loading.
  const std::string& prefill_device() const { return prefill_device_; }
  const std::string& decode_device() const { return decode_device_; }
  int host_threads() const { return host_threads_; }  // that reading a prompt keeps busy
  int context() const { return scheduler_->context(); }
  const std::vector<NamedPeer>& peers() const { return peers_; }
  DeviceSet& device_set() { return *device_set_; }
  SchedulerLoad load() const { return scheduler_->load(); }
  const Scheduler& scheduler() const { return *scheduler_; }

  // Such as "prefill on auto, decode on cpu, a context of 8192 tokens".
  std::string summary() const;
  // A device's first prompt loads its kernels and pages its weights in. This runs one, and leaves
  // nothing in the cache.
  void warm_up();

  // A request with the model's own sampling settings and every one of its EOS ids, and no prompt.
  Request default_request();

  // Requests that are under way together are batched. Throws Error if this one cannot run.
  std::unique_ptr<Generation> start(Request request);

 private:
  std::shared_ptr<OpenModel> open_;
  std::string prefill_device_;
  std::string decode_device_;
  std::vector<NamedPeer> peers_;
  int host_threads_ = 0;
  std::unique_ptr<DeviceSet> device_set_;
  std::unique_ptr<TraceLog> trace_;
  std::unique_ptr<Scheduler> scheduler_;
};

}  // namespace pd

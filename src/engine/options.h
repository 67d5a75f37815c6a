#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "backends/coreml/ane/ane.h"
#include "backends/coreml/options.h"
#include "backends/remote/options.h"
#include "base/system.h"
#include "model/hub/hub.h"
#include "model/model.h"
#include "pd/llm.h"
#include "scheduler/limits.h"

namespace pd {

using Warn = std::function<void(const std::string& line)>;

// As --weights names them. Throws UsageError.
void choose_weights(const std::string& name, WeightOptions& out);
KvType kv_type_named(const std::string& name);  // likewise for --kv

struct EngineOptions {
  std::string model;  // a folder, a GGUF file or a hub id
  std::string prefill = "auto";
  std::string decode = "auto";
  WeightOptions weights;
  int context = 0;  // 0 for the model's own, as far as memory allows
  int threads = 0;  // in all; 0 for the cores this process may use
  std::filesystem::path chat_template;
  CoreMlOptions core_ml;  // for `ane` and `ane-sim`
  SchedulerLimits limits;
  std::vector<std::string> peers;  // addresses of prefill workers that `auto` or a request may use
  PeerOptions remote;              // for those, and for a prefill device that is an address
  // If the engine is for just one prompt, its length. A second device must then pay for its
  // loading.
  int only_prompt = 0;
  std::filesystem::path trace;  // if set, written when the engine ends; see TraceLog
  std::string draft = "auto";   // or off, lookup, mtp, or a smaller model
  std::string draft_device = "auto";
  std::size_t kv_bytes = 0;               // for each runner here; 0 for what its device can spare
  std::optional<std::size_t> gpu_memory;  // the most that the process takes on each GPU
  KvType kv = KvType::kF16;
  std::filesystem::path cache_dir;  // if set, prompts are kept there for later processes
  std::optional<std::size_t> cache_dir_bytes;
  bool adds_devices = true;  // whether `auto` may load the model on a second device here

  // These are called while the model loads, one at a time.
  std::function<void(const AnePlacement&)> on_placement = [](const AnePlacement&) {};
  DownloadProgress on_download;
  Warn warn = [](const std::string&) {};
  Warn info = [](const std::string&) {};

  int thread_count() const { return threads > 0 ? threads : usable_cores(); }
  bool has_draft_model() const {
    return draft != "auto" && draft != "off" && draft != "lookup" && draft != "mtp";
  }
  HubSettings hub() const;
};

// Throws UsageError.
EngineOptions engine_options(const std::string& model, const LoadOptions& options);

}  // namespace pd

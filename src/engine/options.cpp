#include "engine/options.h"

#include "base/error.h"

namespace pd {

void choose_weights(const std::string& name, WeightOptions& out) {
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (name == name_of(type)) out.type = type;
  }
  out.bits = name == "q8" ? 8 : name == "q4" ? 4 : 0;
  if (name != "auto" && !out.type && out.bits == 0) {
    fail<UsageError>("--weights {} is not supported; use auto, f32, f16, bf16, q8 or q4", name);
  }
}

KvType kv_type_named(const std::string& name) {
  if (name != "f16" && name != "q8")
    fail<UsageError>("--kv {} is not supported; use f16 or q8", name);
  return name == "q8" ? KvType::kQ8 : KvType::kF16;
}

HubSettings EngineOptions::hub() const {
  HubSettings settings = HubSettings::from_environment();
  settings.warn = warn;
  return settings;
}

EngineOptions engine_options(const std::string& model, const LoadOptions& options) {
  if (options.context < 0 || options.threads < 0 || options.threads > 1024) {
    fail<UsageError>("context and threads cannot be negative, and threads go up to 1024");
  }
  EngineOptions result = {.model = model,
                          .prefill = options.prefill,
                          .decode = options.decode,
                          .weights = {.random = options.random_weights},
                          .context = options.context,
                          .threads = options.threads,
                          .chat_template = options.chat_template,
                          .peers = options.peers,
                          .draft = options.draft,
                          .draft_device = options.draft_device,
                          .gpu_memory = options.gpu_memory,
                          .kv = kv_type_named(options.kv),
                          .cache_dir = options.cache_dir,
                          .cache_dir_bytes = options.cache_dir_size};
  choose_weights(options.weights, result.weights);
  result.remote.key = options.peer_key;
  result.remote.allow_coarser = options.allow_coarser_peer;
  if (options.on_warning) result.core_ml.reports.warn = result.warn = options.on_warning;
  return result;
}

}  // namespace pd

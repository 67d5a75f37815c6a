#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace pd {
namespace gguf {
class File;
}

struct HubSettings {
  std::string endpoint = "https://huggingface.co";  // without a final slash
  std::filesystem::path cache;
  std::string token;  // sent to `endpoint` and nowhere else
  bool offline = false;
  std::filesystem::path ca_bundle;  // empty for libcurl's own
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(30);
  std::chrono::milliseconds retry_delay{500};  // doubles with each failure in a row
  // The most that one request waits in all, when the hub asks it to.
  std::chrono::seconds max_wait = std::chrono::minutes(10);
  // Told of a long wait, a refused token or a mended file. It may throw to stop the download.
  std::function<void(const std::string&)> warn = [](const std::string&) {};

  // Reads the variables that the Python tools read; docs/downloads.md lists them.
  static HubSettings from_environment();
};

// Each includes the one before it.
enum class ModelFiles {
  kTokenizer,  // tokenizer.json, its configs and the chat templates
  kConfig,     // config.json and generation_config.json
  kAll,        // model.safetensors, or the index and its shards
};

// Called on the caller's thread for each file that is downloaded: first with the bytes already
// held, then as more arrive (and about once a second while none do), and exactly once with
// done == total, when the file is verified. It may be empty. It may throw to stop the download,
// which a later call resumes.
using DownloadProgress =
    std::function<void(std::string_view file, std::uint64_t done, std::uint64_t total)>;

// A caller's own look at a model's tokenizer, just before its weights are downloaded. Each may be
// empty, and throws Error to refuse the model.
struct TextCheck {
  std::function<void(const std::filesystem::path&)> folder;  // has all but the weights
  std::function<void(const gguf::File&)> gguf;               // only the header
};

// Where the model `name` is: an existing folder or GGUF file as it is; for "owner/name" its
// snapshot in the cache; for "owner/name:TAG" that GGUF file there, or its first part. Those of
// `files` that are missing or truncated are downloaded. If none is, the network is not touched.
// What read_config or load_model would refuse is refused before the weights are downloaded, if
// `files` includes what they read. Threads and processes may share a cache, with each other and
// with the Python tools. The forms in model_name.h are understood too. Throws Error.
std::filesystem::path find_model(const std::string& name, ModelFiles files,
                                 const HubSettings& settings, const DownloadProgress& progress,
                                 const TextCheck& check_text = {});

// The same for a name that is known to be "owner/name" or "owner/name:TAG", and never a path.
std::filesystem::path find_hub_model(const std::string& name, ModelFiles files,
                                     const HubSettings& settings, const DownloadProgress& progress,
                                     const TextCheck& check_text = {});

}  // namespace pd

#pragma once

#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "model/hub/hub.h"
#include "model/hub/mock_hub.h"
#include "model/safetensors_writer.h"
#include "support/support.h"

namespace pd::test {

// Changes environment variables until it is destroyed.
class ScopedEnvironment {
 public:
  ~ScopedEnvironment() {
    for (const auto& [name, value] : before_) put(name, value);
  }

  void set(const std::string& name, const std::optional<std::string>& value) {
    const char* old = std::getenv(name.c_str());
    before_.try_emplace(name, old ? std::optional<std::string>(old) : std::nullopt);
    put(name, value);
  }

 private:
  static void put(const std::string& name, const std::optional<std::string>& value) {
    value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
  }

  std::map<std::string, std::optional<std::string>> before_;
};

// A mock hub with one small model, and an empty cache.
class HubTest : public testing::Test {
 protected:
  static constexpr const char* kWeights = "model.safetensors";
  static constexpr const char* kIndex = "model.safetensors.index.json";

  HubTest() {
    variables.set("no_proxy", "127.0.0.1");
    for (const char* name : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                             "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
      tensors[fmt::format("model.layers.0.{}.weight", name)] = counting("2,2", 4);
    }
    for (const char* name :
         {"layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"}) {
      tensors[fmt::format("model.{}.weight", name)] = counting("2", 2);
    }
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"] = counting("12500,2", 25'000);
    settings.warn = [this](const std::string& line) { warnings.push_back(line); };
    model.files = {{"README.md", "A model."},
                   {"chat_template.jinja", "{{ messages }}"},
                   {"config.json", config_with(R"("model_type": "llama")")},
                   {"consolidated.safetensors", "the same weights again"},
                   {"generation_config.json", R"({"top_k": 5})"},
                   {kWeights, SafetensorsFile(tensors).bytes()},
                   {"onnx/config.json", "{}"},
                   {"original/model.safetensors", "and again"},
                   {"pytorch_model.bin", "a pickle"},
                   {"tokenizer.json", R"({"model": {}})"},
                   {"tokenizer_config.json", "hello world\n"}};
  }

  // A later key replaces an earlier one.
  static std::string config_with(const std::string& keys) {
    return R"({"model_type": "llama", "vocab_size": 12500, "hidden_size": 2, "intermediate_size": 2,
               "num_hidden_layers": 1, "num_attention_heads": 1, )" +
           keys + "}";
  }

  void shard_the_model() {
    model.files.erase(kWeights);
    const auto middle = std::next(tensors.begin(), 5);
    model.files["part 1.safetensors"] = SafetensorsFile({tensors.begin(), middle}).bytes();
    model.files["part 2.safetensors"] = SafetensorsFile({middle, tensors.end()}).bytes();
    model.files[kIndex] = R"({"weight_map": {"a": "part 1.safetensors", "b": "part 2.safetensors",
                                             "c": "part 1.safetensors"}})";
  }

  std::filesystem::path find(ModelFiles files = ModelFiles::kAll,
                             const DownloadProgress& progress = {}) const {
    return find_model(id, files, settings, progress);
  }

  std::string failure(ModelFiles files = ModelFiles::kAll) const {
    return error_of([&] { find(files); });
  }

  std::filesystem::path repository() const { return settings.cache / "models--Acme--Tiny-Chat"; }
  std::filesystem::path snapshot() const { return repository() / "snapshots" / model.commit; }
  std::filesystem::path blob(const std::string& name) const {
    return repository() / "blobs" / server.etag_of(name);
  }
  std::filesystem::path partial_blob(const std::string& name) const {
    return blob(name) += ".incomplete";
  }

  // The names of the files in a snapshot, each of which must equal the hub's.
  std::set<std::string> checked_files(const std::filesystem::path& folder) const {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.is_directory()) continue;
      const std::string name = entry.path().lexically_relative(folder);
      EXPECT_TRUE(read_file(entry.path()) == model.files.at(name)) << name;
      names.insert(name);
    }
    return names;
  }

  // The Range header of each request for the weights since the last call, but those for
  // their header.
  std::vector<std::string> weight_ranges() {
    std::vector<std::string> ranges;
    for (const SeenRequest& request : server.take_requests()) {
      if (request.at_store && !request.reads_head()) ranges.push_back(request.range);
    }
    return ranges;
  }

  ScopedEnvironment variables;
  StoredTensors tensors;
  std::vector<std::string> warnings;
  TempDir temp;
  MockHub server;
  MockModel& model = server.model;
  std::string id = model.id;
  HubSettings settings{.endpoint = server.endpoint(),
                       .cache = temp.path() / "hub",
                       .retry_delay = std::chrono::milliseconds(1)};
};

}  // namespace pd::test

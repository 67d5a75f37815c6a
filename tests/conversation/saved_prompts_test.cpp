// Which models share saved prompts. It needs real files, which a scripted model has.

#include "engine/saved_prompts.h"

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "conversation/scripted_model.h"
#include "engine/engine.h"

namespace pd::test {
namespace {

class SavedIdentity : public testing::Test {
 protected:
  EngineOptions options_of(const ScriptedModel& scripted) const {
    EngineOptions options = scripted.options();
    options.cache_dir = dir.path();
    return options;
  }

  int cached_tokens(const ScriptedModel& scripted) const {
    Engine engine(options_of(scripted));
    const Request request = {
        .prompt = std::vector<Token>(100, 'a'), .max_tokens = 1, .keep_kv = true};
    return engine.start(request)->wait().outcome.cached_tokens();
  }

  static std::string identity_with(const EngineOptions& options) {
    return saving_for(*OpenModel(options).model, options).identity;
  }

  const ScriptedModel model{{"Hello"}};
  const TempDir dir;
};

TEST_F(SavedIdentity, ACopySharesAndAFineTuneOfOneBitDoesNot) {
  EXPECT_EQ(cached_tokens(model), 0);
  EXPECT_EQ(cached_tokens(model), 99);
  EXPECT_EQ(cached_tokens(ScriptedModel({"Hello"})), 99);

  // In place, with the size and the date that it had.
  const std::filesystem::path file = model.folder().path() / "model.safetensors";
  const auto date = std::filesystem::last_write_time(file);
  std::string bytes = read_file(file);
  std::uint64_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof header);
  const Json tensor =
      Json::parse(bytes.substr(sizeof header, header)).at("model.layers.0.self_attn.k_proj.weight");
  bytes.at(sizeof header + header + tensor.at("data_offsets").at(0).get<std::size_t>()) ^= 1;
  std::ofstream(file, std::ios::binary) << bytes;
  std::filesystem::last_write_time(file, date);
  EXPECT_EQ(cached_tokens(model), 0);
}

TEST_F(SavedIdentity, CoarserKvIsKeptApart) {
  const EngineOptions usual = options_of(model);
  std::vector<EngineOptions> all(5, usual);
  all[1].kv = KvType::kQ8;
  all[2].remote.q8 = true;
  all[3].remote.allow_coarser = true;
  all[4].core_ml.shape.weights = ExportOptions::Weights::kPalette4;
  std::set<std::string> identities;
  for (const EngineOptions& options : all) identities.insert(identity_with(options));
  EXPECT_EQ(identities.size(), all.size());
}

TEST_F(SavedIdentity, AnAlteredNoteIsNotBelieved) {
  const std::string identity = identity_with(options_of(model));
  const auto notes = entries_of(dir.path() / saved::Folder::kName);
  ASSERT_EQ(notes.size(), 1);
  std::string note = read_file(notes.front());
  note[0] ^= 1;
  std::ofstream(notes.front(), std::ios::binary) << note;
  EXPECT_EQ(identity_with(options_of(model)), identity);
}

}  // namespace
}  // namespace pd::test

// The exporter and its cache.

#include "backends/coreml/export.h"

#include <atomic>
#include <csignal>
#include <thread>

#include "backends/coreml/exporter.h"
#include "backends/coreml/package/format.h"
#include "backends/coreml/package/reader.h"
#include "base/error.h"
#include "base/files.h"
#include "base/system.h"
#include "support/models.h"
#include "support/support.h"

namespace pd::coreml {
namespace {

namespace fs = std::filesystem;
using enum ExportOptions::Weights;
using test::error_of;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

std::vector<std::string> names_of(const std::vector<Variable>& variables) {
  std::vector<std::string> names;
  names.reserve(variables.size());
  for (const Variable& variable : variables) names.push_back(variable.name);
  return names;
}

class Exporting : public testing::Test {
 protected:
  Exporting() {
    options.reports.info = [&](const std::string& line) { infos.push_back(line); };
    options.reports.warn = [&](const std::string& line) { warnings.push_back(line); };
  }

  Export write() { return write_export(*model, options.shape, out, options.reports); }
  Export cached() { return cached_export(*model, options); }

  const test::TempDir dir;
  const fs::path out = dir.path() / "out";
  std::shared_ptr<Model> model = test::family_model("qwen2");
  CoreMlOptions options = {{.chunk = 32, .context = 96, .layers_per_package = 2}, dir.path()};
  std::vector<std::string> infos;
  std::vector<std::string> warnings;
};

TEST_F(Exporting, KnowsItsSizeBeforehand) {
  for (const auto weights : {kF16, kInt8, kPalette8, kPalette4}) {
    options.shape.weights = weights;
    std::uint64_t reported = 0;
    options.reports.progress = [&](std::uint64_t done, std::uint64_t) { reported = done; };
    const Export result = write();
    std::uint64_t bytes = 0;
    for (const fs::path& package : result.packages) {
      for (const auto& entry : fs::recursive_directory_iterator(package)) {
        if (entry.is_regular_file()) bytes += entry.file_size();
      }
    }
    EXPECT_EQ(result.bytes, bytes);
    EXPECT_EQ(reported, bytes);
    EXPECT_EQ(export_bytes(*model, options.shape), bytes);
  }
  EXPECT_THAT(names_in(dir.path()), ElementsAre("out"));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Exporting, HasAMaskForEachWindowAndOnlyKvInTheLastLayer) {
  const Export result = write();
  ASSERT_EQ(result.packages.size(), 2);
  const Package first(result.packages[0]);
  EXPECT_THAT(names_of(first.functions()[0].inputs),
              ElementsAre("x", "rope_cos", "rope_sin", "k_past_0", "v_past_0", "mask", "k_past_1",
                          "v_past_1", "mask_70"));
  const Package last(result.packages[1]);
  EXPECT_THAT(names_of(last.functions()[0].inputs), ElementsAre("x", "rope_cos", "rope_sin"));
  EXPECT_THAT(names_of(last.functions()[0].outputs), ElementsAre("k_new_2", "v_new_2", "peak"));
}

TEST_F(Exporting, HasCapacitiesThatShareTheirWeights) {
  options.shape = {.context = kMaxAxis};
  const Export several = write();
  EXPECT_THAT(several.layout.pasts, ElementsAre(384, 1920, 8064, kMaxAxis - 128));
  EXPECT_EQ(Package(several.packages[0]).functions().size(), 4);
  const std::string weights = read_file(several.packages[0] / kWeightFile);
  options.shape.macos = 14;
  const Export one = write();
  EXPECT_EQ(Package(one.packages[0]).functions().size(), 1);
  EXPECT_TRUE(read_file(one.packages[0] / kWeightFile) == weights);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Exporting, ReplacesWhatVersion1Wrote) {
  write();
  std::string manifest = read_file(out / "export.json");
  manifest.replace(manifest.find("\"version\": 2"), 12, "\"version\": 1");
  write_file(out / "export.json", manifest);
  fs::create_directory(dir.path() / "coreml-v1");
  fs::copy(out, dir.path() / "coreml-v1/0123", fs::copy_options::recursive);
  write();
  EXPECT_THAT(read_file(out / "export.json"), HasSubstr("\"version\": 2"));
  EXPECT_TRUE(fs::exists(cached().packages[0]));
  EXPECT_FALSE(fs::exists(dir.path() / "coreml-v1"));
}

// What is changed behind an unchanged stamp goes unnoticed, and so was not read.
TEST_F(Exporting, ReadsNothingAgainWhileItsFilesAreUntouched) {
  struct Stamped : TensorSource {
    bool has(const std::string&) const override { return false; }
    Matrix get(const std::string&, const std::vector<int>&) override { return {}; }
    std::string stamp() const override { return text; }
    std::string text = "first";
  };
  const std::unique_ptr<TensorSource> weights = std::move(model->source);
  model->source = std::make_unique<Stamped>();
  const Export first = cached();
  std::swap(model->layers[0].mlp.gate, model->layers[0].mlp.up);
  write_file(first.packages[0] / kWeightFile, "other");
  write_file(first.folder / "stamp.txt", Exporter(*model, options.shape).stamp(first.folder));
  EXPECT_EQ(cached().folder, first.folder);
  EXPECT_EQ(infos.size(), 1);
  static_cast<Stamped&>(*model->source).text = "second";
  EXPECT_NE(cached().folder, first.folder);
}

TEST_F(Exporting, NeverDestroysOtherFiles) {
  dir.write("out", "a file");
  EXPECT_THAT(error_of([&] { write(); }), HasSubstr("not a folder"));
  fs::remove(out);
  fs::create_directory(out);
  dir.write("out/export.json", "{}");
  EXPECT_THAT(error_of([&] { write(); }), HasSubstr("not part of an export"));
  fs::remove(out / "export.json");
  write_export(*model, options.shape, out / "");
  dir.write("out/notes.txt", "mine");
  EXPECT_THAT(error_of([&] { write(); }), HasSubstr("notes.txt"));
  EXPECT_EQ(read_file(out / "notes.txt"), "mine");
}

TEST_F(Exporting, NeverDestroysWhatLiesInsideAPackage) {
  const fs::path package = write().packages[1];
  for (const char* name : {"notes.txt", "Data/com.apple.CoreML/weights/mine.bin"}) {
    write_file(package / name, "mine");
    EXPECT_THAT(error_of([&] { write(); }), HasSubstr(name));
    EXPECT_TRUE(fs::remove(package / name));
  }
  write_file(package / kModelFile, "as I edited it");
  EXPECT_THAT(error_of([&] { write(); }), HasSubstr("has changed since it was exported"));
  EXPECT_EQ(read_file(package / kModelFile), "as I edited it");

  fs::remove(package / kModelFile);
  write_file(package / "Data/.DS_Store", "the Finder's");
  write();
  EXPECT_TRUE(fs::exists(package / kModelFile));
  fs::remove_all(package);
  write_file(package, "a file of mine under its name");
  EXPECT_THAT(error_of([&] { write(); }), HasSubstr("not part of an export"));
}

TEST_F(Exporting, KeepsNothingOfWeightsThatChangedMeanwhile) {
  struct Changing : TensorSource {
    bool has(const std::string&) const override { return false; }
    Matrix get(const std::string&, const std::vector<int>&) override { return {}; }
    void check_files() const override {
      if (changed) fail("changed");
    }
    bool changed = false;
  };
  const std::unique_ptr<TensorSource> weights = std::move(model->source);
  model->source = std::make_unique<Changing>();
  options.reports.progress = [&](auto...) {
    static_cast<Changing&>(*model->source).changed = true;
  };
  EXPECT_EQ(error_of([&] { cached(); }), "changed");
  EXPECT_THAT(names_in(dir.path() / fmt::format("coreml-v{}", kExportVersion)), IsEmpty());
  EXPECT_EQ(error_of([&] { write(); }), "changed");
  EXPECT_FALSE(fs::exists(out));
}

TEST_F(Exporting, KeepsTheEarlierExportIfStopped) {
  write();
  const std::string manifest = read_file(out / "export.json");
  options.shape.weights = kInt8;
  options.reports.progress = [](std::uint64_t done, std::uint64_t total) {
    if (done > total / 2) fail("stopped");
  };
  EXPECT_EQ(error_of([&] { write(); }), "stopped");
  EXPECT_EQ(read_file(out / "export.json"), manifest);
  EXPECT_THAT(names_in(dir.path()), ElementsAre("out"));
}

TEST_F(Exporting, RefusesByName) {
  const auto refusal = [&](ExportOptions shape) {
    return error_of([&] { write_export(*model, shape, out); });
  };
  EXPECT_THAT(refusal({.chunk = 0}), HasSubstr("chunk of 0"));
  EXPECT_THAT(refusal({.context = 1 << 30}), HasSubstr("context of"));
  EXPECT_THAT(refusal({.layers_per_package = -1}), HasSubstr("-1 layers"));
  EXPECT_THAT(refusal({.chunk = 4096, .context = 1 << 17}), HasSubstr("too large"));
  std::vector<float> huge(model->spec.hidden * model->layers[1].mlp.up.rows, 1e5F);
  model->layers[1].mlp.up.type = DType::kF32;
  model->layers[1].mlp.up.data = reinterpret_cast<const std::byte*>(huge.data());
  for (const auto weights : {kF16, kInt8, kPalette4}) {
    EXPECT_THAT(refusal({.weights = weights}),
                HasSubstr("layer 1's up projection has a weight beyond"));
  }
  EXPECT_THAT(names_in(dir.path()), IsEmpty());
}

// The model only claims to be this large: the refusal comes before any matrix is read.
TEST_F(Exporting, RefusesAnExportLargerThanTheDisk) {
  ModelSpec& spec = model->spec;
  LayerWeights layer = model->layers[0];
  constexpr int kWidth = 6'000'000;
  layer.mlp.gate.rows = layer.mlp.up.rows = layer.mlp.down.cols = kWidth;
  const std::size_t count = fs::space(dir.path()).available / (3 * layer.mlp.up.bytes()) + 4;
  spec.layers = std::vector(count, LayerSpec{spec.attention(0), MlpSpec{kWidth}});
  model->layers.assign(count, layer);
  options.shape.chunk = 1;
  EXPECT_THAT(error_of([&] { write(); }), HasSubstr("is free at"));
  EXPECT_THAT(names_in(dir.path()), IsEmpty());
}

TEST_F(Exporting, WarnsOfWhatDoesNotSuitTheNeuralEngine) {
  options.shape = {.chunk = 20, .context = 20000};
  write();
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("limit of 16384"), HasSubstr("multiple of 32")));
}

TEST_F(Exporting, CachesByWeightsAndOptions) {
  const Export first = cached();
  EXPECT_THAT(infos, ElementsAre(HasSubstr(format_bytes(first.bytes))));
  model = test::family_model("qwen2");
  EXPECT_EQ(cached().folder, first.folder);
  EXPECT_EQ(infos.size(), 1);

  const std::vector<std::function<void()>> changes = {
      [&] { std::swap(model->layers[0].mlp.gate, model->layers[0].mlp.up); },
      [&] { model->layers[2].attention.v_bias[3] += 1; },
      [&] { model->spec.norm_eps *= 2; },
      [&] { model->spec.attention(1).window = 9; },
      [&] { options.shape.weights = kInt8; },
      [&] { options.shape.chunk = 64; },
      [&] { options.shape.context = 90; },
      [&] { options.shape.layers_per_package = 1; },
      [&] { options.shape.attention = ExportOptions::Attention::kHeadByHead; }};
  for (const auto& change : changes) {
    change();
    cached();
  }
  EXPECT_EQ(names_in(first.folder.parent_path()).size(), 1 + changes.size());
}

TEST_F(Exporting, ReplacesADamagedEntry) {
  const Export entry = cached();
  const fs::path weights = entry.packages[0] / kWeightFile;
  const std::string original = read_file(weights);
  std::string flipped = original;
  flipped[flipped.size() / 2] ^= 1;
  const std::vector<std::function<void()>> faults = {
      [&] { write_file(weights, flipped); }, [&] { fs::resize_file(weights, 0); },
      [&] { fs::remove_all(entry.packages[1]); },
      [&] { write_file(entry.folder / "export.json", "{"); }};
  for (const auto& fault : faults) {
    fault();
    warnings.clear();
    EXPECT_EQ(cached().folder, entry.folder);
    EXPECT_THAT(warnings, ElementsAre(HasSubstr("damaged")));
    EXPECT_TRUE(read_file(weights) == original);
  }
}

TEST_F(Exporting, ClearsUpAfterAKilledExport) {
  CoreMlOptions killed = options;
  killed.reports.progress = [](std::uint64_t done, std::uint64_t total) {
    if (done > total / 2) std::raise(SIGKILL);
  };
  for (const bool same_key : {true, false}) {
    options.cache = killed.cache = dir.path() / (same_key ? "same" : "other");
    killed.shape.weights = same_key ? kF16 : kInt8;
    EXPECT_EXIT(cached_export(*model, killed), testing::KilledBySignal(SIGKILL), "");
    const fs::path entry = cached().folder;
    EXPECT_THAT(names_in(entry.parent_path()), ElementsAre(entry.filename()));
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Exporting, ConcurrentUsersExportOnce) {
  std::atomic<int> exports = 0;
  options.reports.info = [&](const std::string& line) {
    exports += line.starts_with("exporting") ? 1 : 0;
  };
  std::vector<Export> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (Export& result : results) threads.emplace_back([&] { result = cached(); });
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(exports, 1);
  for (const Export& result : results) EXPECT_EQ(result.packages, results[0].packages);
  EXPECT_EQ(names_in(results[0].folder.parent_path()).size(), 1);
}

TEST_F(Exporting, NamesACacheThatCannotBeWritten) {
  options.cache = dir.write("file", "") / "cache";
  EXPECT_THAT(error_of([&] { cached(); }), HasSubstr("XDG_CACHE_HOME"));
}

}  // namespace
}  // namespace pd::coreml

#include "backends/coreml/ane/compiled_model.h"

#include "backends/coreml/ane/block.h"
#include "backends/coreml/package/program.h"
#include "backends/coreml/staging.h"

namespace pd::ane {
namespace {

namespace fs = std::filesystem;

constexpr Integer kCpuOnly = 0;
constexpr Integer kCpuAndNeuralEngine = 3;

// Core ML's temporary folder may be on another volume.
void move_folder(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::create_directories(to.parent_path(), error);
  fs::rename(from, to, error);
  if (error) fs::copy(from, to, fs::copy_options::recursive, error);
  std::error_code ignored;
  fs::remove_all(from, ignored);
  if (error) fail("cannot write {}: {}; check the free disk space", to.string(), error.message());
}

void compile(const ObjC& objc, const fs::path& package, const fs::path& to) {
  const auto failure = await_result(
      objc,
      [&](Id block) {
        objc.send<void>(objc.type("MLModel"),
                        "compileModelAtURL:completionHandler:", objc.folder_url(package), block);
      },
      [&](Id url) { move_folder(objc.text(objc.send(url, "path")), to); });
  if (failure)
    fail("Core ML cannot compile {}: {}; use another device", package.string(), *failure);
}

// Null, with `*error` set, if it does not load.
Ref try_load(const ObjC& objc, const fs::path& compiled, const std::string& function, Id* error) {
  return objc.retain(objc.send(objc.type("MLModel"), "modelWithContentsOfURL:configuration:error:",
                               objc.folder_url(compiled), configuration(objc, function).get(),
                               error));
}

}  // namespace

fs::path beside(const ObjC& objc, const fs::path& package, const std::string& extension) {
  return package.parent_path() / fmt::format("{}{}{}.{}", package.stem().string(),
                                             objc.stand_in().empty() ? "" : ".stand-in",
                                             objc.cpu_only() ? ".cpu-only" : "", extension);
}

Ref configuration(const ObjC& objc, const std::string& function) {
  Ref made = objc.create("MLModelConfiguration");
  objc.send<void>(made.get(), "setComputeUnits:", objc.cpu_only() ? kCpuOnly : kCpuAndNeuralEngine);
  if (function != coreml::kOnlyFunction)
    objc.send<void>(made.get(), "setFunctionName:", objc.string(function));
  return made;
}

Ref load_compiled(const ObjC& objc, const fs::path& package, const std::string& function) {
  const fs::path compiled = compiled_path(objc, package);
  Id error = nullptr;
  try {
    // Held while loading too, so that nobody replaces the folder meanwhile.
    coreml::Staging staging(compiled, [] {});
    if (fs::exists(compiled)) {
      if (Ref model = try_load(objc, compiled, function, &error)) return model;
    }
    compile(objc, package, staging.folder());
    staging.commit();
    if (Ref model = try_load(objc, compiled, function, &error)) return model;
  } catch (const fs::filesystem_error& fault) {
    fail("cannot write {}: {}; check the folder", compiled.string(), fault.code().message());
  }
  fail("Core ML cannot load {}: {}; use another device", compiled.string(), objc.describe(error));
}

}  // namespace pd::ane

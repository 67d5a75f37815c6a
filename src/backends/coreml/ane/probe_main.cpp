// pd-ane-probe: loads and runs one package, in a process that the engine can afford to lose.

#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <string>

#include "backends/coreml/ane/compiled_model.h"
#include "backends/coreml/ane/core_ml_package.h"
#include "backends/coreml/ane/placement.h"
#include "backends/coreml/ane/probe.h"
#include "backends/coreml/ane/verdict.h"
#include "base/system.h"

namespace pd::ane {
namespace {

// The verdict is rewritten before each stage, so that it tells how far a dead process came.
void try_package(const std::filesystem::path& package, const std::string& function,
                 const std::filesystem::path& file, const std::shared_ptr<const ObjC>& objc) {
  Verdict verdict = {.system = objc->system_version()};
  const auto enter = [&](std::string_view stage) {
    verdict.stage = stage;
    write_verdict(file, verdict);
  };
  try {
    enter(kLoading);
    {
      const Clock::time_point began = Clock::now();
      CoreMlPackage loaded(objc, package, function);
      verdict.load_ms = milliseconds(Clock::now() - began);
      enter(kPredicting);
      loaded.predict({});
    }
    enter(kPlanning);
    verdict.placement = read_placement(*objc, compiled_path(*objc, package), function);
  } catch (const Error& error) {
    verdict.error = error.what();
  }
  enter("");
}

}  // namespace
}  // namespace pd::ane

int main(int count, char** words) {
  if (count != 7) {
    std::fputs("usage: pd-ane-probe PACKAGE FUNCTION VERDICT DEADLINE_MS STAND_IN UNITS\n", stderr);
    return 2;
  }
  try {
    const rlimit no_core = {0, 0};
    ::setrlimit(RLIMIT_CORE, &no_core);
    // Ends a hang even if the parent, which keeps the deadline, has died.
    ::alarm(static_cast<unsigned>(std::stoll(words[4]) / 1000 + 10));
    pd::ane::try_package(words[1], words[2], words[3],
                         std::make_shared<pd::ane::ObjC>(words[5], words[6] == std::string("cpu")));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

#include "backends/coreml/ane/probe.h"

#include <csignal>
#include <cstring>
#include <fstream>

#include "backends/coreml/ane/compiled_model.h"
#include "backends/coreml/ane/process.h"
#include "backends/coreml/ane/verdict.h"
#include "backends/coreml/staging.h"
#include "base/companion.h"
#include "base/files.h"

namespace pd::ane {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVerdictFile = "verdict.json";

std::string last_line(const fs::path& log) {
  std::ifstream file(log);
  std::string last;
  for (std::string line; std::getline(file, line);) {
    if (!line.empty()) last = line;
  }
  return last.substr(0, 200);
}

std::string describe(const Ending& ending, std::chrono::milliseconds deadline) {
  if (ending.timed_out) return fmt::format("hung for {:g} s", deadline.count() / 1000.0);
  if (ending.signal == SIGKILL) return "was killed";
  if (ending.signal) return fmt::format("crashed ({})", ::strsignal(ending.signal));
  return fmt::format("exited with status {}", ending.status);
}

// Runs the child, with `folder` for its files. Throws what should not be remembered: an error that
// Core ML reported is quick to meet again, and may be as passing as a full disk.
Verdict run_child(const ObjC& objc, const fs::path& package, const std::string& function,
                  const AneOptions& options, const fs::path& folder) {
  const fs::path log = folder / "output.txt";
  const Ending ending =
      run_program({probe_program(options), package, function, folder / kVerdictFile,
                   std::to_string(options.probe_deadline.count()), objc.stand_in(),
                   objc.cpu_only() ? "cpu" : "ane"},
                  log, options.probe_deadline);
  if (ending.signal == SIGINT || ending.signal == SIGTERM || ending.signal == SIGHUP) {
    fail("the probe of the Neural Engine was interrupted; run the command again");
  }
  const std::string system = objc.system_version();
  Verdict verdict = read_verdict(folder / kVerdictFile, system)
                        .value_or(Verdict{.system = system, .stage = std::string(kStarting)});
  if (!verdict.error.empty()) throw Error(verdict.error);
  // Core ML then says nothing else, and runs the package on the CPU, many times as slowly.
  constexpr std::string_view kFailedCompile = "ANECCompile() FAILED";
  if (verdict.stage.empty() && read_file(log).find(kFailedCompile) != std::string::npos) {
    verdict.error = fmt::format("the Neural Engine's compiler refused {} (see {})",
                                package.filename().string(), log.filename().string());
  }
  if (verdict.stage.empty()) return verdict;

  const std::string said = last_line(log);
  const std::string fate =
      fmt::format("{} while {} {}{}", describe(ending, options.probe_deadline), verdict.stage,
                  package.filename().string(), said.empty() ? "" : ", after printing: " + said);
  if (verdict.stage == kStarting) fail("pd-ane-probe {}; build or install it again", fate);
  if (verdict.stage == kPlanning) {
    verdict.placement = {.unknown = "Core ML " + fate};  // The package itself works.
  } else {
    verdict.error = "Core ML " + fate;
    if (ending.timed_out) verdict.missed_deadline_ms = options.probe_deadline.count();
  }
  return verdict;
}

Verdict find_verdict(const ObjC& objc, const fs::path& package, const std::string& function,
                     const AneOptions& options, const CoreMlReports& reports,
                     const fs::path& folder) {
  // Taken first, so that of several processes one probes and the others read what it found.
  coreml::Staging staging(folder, [] {});
  if (const auto known = read_verdict(folder / kVerdictFile, objc.system_version())) {
    const std::int64_t missed = known->missed_deadline_ms;
    if (missed == 0 || missed >= options.probe_deadline.count()) return *known;
  }
  reports.info(fmt::format("Compiling and trying {} ({}) in Core ML, once; this can take minutes",
                           package.filename().string(), function));
  fs::create_directories(staging.folder());
  Verdict verdict = run_child(objc, package, function, options, staging.folder());
  write_verdict(staging.folder() / kVerdictFile, verdict);
  staging.commit();
  return verdict;
}

}  // namespace

fs::path probe_program(const AneOptions& options) {
  return options.probe_program.empty() ? find_companion("pd-ane-probe") : options.probe_program;
}

Verdict probe(const ObjC& objc, const fs::path& package, const std::string& function,
              const AneOptions& options, const CoreMlReports& reports) {
  const fs::path folder = beside(objc, package, function + ".probe");
  Verdict verdict;
  try {
    verdict = find_verdict(objc, package, function, options, reports, folder);
  } catch (const fs::filesystem_error& fault) {
    fail("cannot write {}: {}; check the folder", folder.string(), fault.code().message());
  }
  if (!verdict.error.empty()) {
    fail(
        "{}; use another device, fewer layers in a package or the other attention layout, or "
        "delete {} to try again",
        verdict.error, folder.string());
  }
  return verdict;
}

}  // namespace pd::ane

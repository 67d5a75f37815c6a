#include <unistd.h>

#include <csignal>
#include <exception>
#include <new>

#include "base/error.h"
#include "cli/arguments.h"
#include "cli/console.h"
#include "cli/input.h"
#include "model/hub/model_name.h"

namespace {

// There is nothing to save: every file is renamed into place only once it is whole.
void exit_interrupted(int /*signal*/) {
  if (::isatty(STDERR_FILENO)) {
    [[maybe_unused]] const auto written = ::write(STDERR_FILENO, "\n", 1);
  }
  ::_exit(130);
}

void report_to(pd::cli::Console& console, pd::EngineOptions& options) {
  options.warn = [&](const std::string& line) { console.warn(line); };
  options.info = [&](const std::string& line) { console.info(line); };
  options.on_download = [&](std::string_view file, std::uint64_t done, std::uint64_t total) {
    console.show_progress(fmt::format("downloading {}", file), done, total);
  };
  pd::CoreMlReports& reports = options.core_ml.reports;
  reports.warn = options.warn;
  reports.info = options.info;
  reports.progress = [&](std::uint64_t done, std::uint64_t total) {
    console.show_progress("writing Core ML packages", done, total);
  };
}

// Says which model a short name has chosen.
void spell_out(std::string& model, const pd::EngineOptions& options) {
  const std::string full = pd::full_model_name(model, options.hub());
  if (full != model && model.find('/') == std::string::npos) options.info("using " + full);
  model = full;
}

}  // namespace

int main(int argc, char** argv) {
  pd::cli::secure_standard_input();
  std::signal(SIGINT, exit_interrupted);
  pd::cli::Console console;
  try {
    std::optional<pd::cli::Arguments> arguments = pd::cli::parse_arguments(argc, argv);
    if (!arguments) return 0;
    report_to(console, arguments->engine);
    spell_out(arguments->engine.model, arguments->engine);
    // Core ML prints diagnostics there. A trace may be meant for /dev/stdout.
    if (arguments->json && arguments->engine.trace.empty()) console.reserve_output();
    return arguments->command(*arguments, console);
  } catch (const pd::UsageError& error) {
    console.error(error.what());
    return 2;
  } catch (const std::bad_alloc&) {
    console.error("out of memory; close other programs or use a smaller model");
  } catch (const std::exception& error) {
    console.error(error.what());
  }
  return 1;
}

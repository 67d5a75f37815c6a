#include "backends/coreml/export.h"

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/report.h"

namespace pd::cli {

int export_command(const Arguments& arguments, Console& console) {
  const OpenModel open(arguments.engine, false);
  const CoreMlOptions& options = arguments.engine.core_ml;
  const coreml::Export written =
      coreml::write_export(*open.model, options.shape, arguments.export_folder, options.reports);
  const std::vector<std::string> packages(written.packages.begin(), written.packages.end());
  if (arguments.json) {
    print_json({{"packages", packages}, {"bytes", written.bytes}}, console);
  } else {
    for (const std::string& package : packages) console.print(package + "\n");
  }
  return 0;
}

}  // namespace pd::cli

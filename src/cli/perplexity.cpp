#include "engine/perplexity.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/report.h"

namespace pd::cli {

int perplexity_command(const Arguments& arguments, Console& console) {
  constexpr int kMostLines = 20;
  const std::string text = read_text_file(arguments.prompt.files.front());
  OpenModel open(arguments.engine);
  const Perplexity result = measure_perplexity(
      open, arguments.engine, text, [&](int done, int windows, const Perplexity& so_far) {
        if (done > 1 && done % ceil_div(windows, kMostLines) != 0) return;
        console.info(fmt::format("window {} of {}: {:.4f} so far", done, windows, so_far.value));
      });
  if (arguments.json) {
    print_json({{"perplexity", result.value}, {"tokens", result.tokens}}, console);
  } else {
    console.print(fmt::format("perplexity {:.4f} over {} tokens\n", result.value, result.tokens));
  }
  warn_of_unread_input(arguments.prompt, console);
  return 0;
}

}  // namespace pd::cli

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/console.h"
#include "engine/engine.h"
#include "pd/llm.h"

namespace pd::cli {

// Says in one line whether a split helped, and why a device that was offered read nothing.
class SplitReport {
 public:
  // Call it after report_reply, while the engine is idle; it may measure for half a second. It is
  // silent if there was no split to be had, or if the same devices read the last prompt too.
  void add(const Reply& reply, Engine& engine, Console& console);

 private:
  std::optional<std::vector<std::string>> helpers_;  // that read the last prompt
};

}  // namespace pd::cli

#pragma once

#include <memory>
#include <vector>

#include "device/runner.h"
#include "model/model.h"

namespace pd {

// A runner of part_of(model, layers).
struct Link {
  Range layers;
  std::unique_ptr<Runner> runner;
};

// One runner out of several, which have all of the model's layers between them, in order. Hidden
// states go from each to the next through the host, so a step is done when submit returns.
std::unique_ptr<Runner> make_chained_runner(std::shared_ptr<const Model> model,
                                            std::vector<Link> links);

}  // namespace pd

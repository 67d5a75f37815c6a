#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/backend.h"

namespace pd {

struct SpreadDevice {
  std::string name;
  std::shared_ptr<const Backend> backend;  // one that decodes
  int index = 0;
};

// One model over several devices, each with a run of whole layers and their KV. A step goes through
// them in turn. GPUs take as much as they hold, and the others share the rest evenly. A device gets
// nothing if the model cannot be cut so often.
std::unique_ptr<Backend> make_spread_backend(std::vector<SpreadDevice> devices);

}  // namespace pd

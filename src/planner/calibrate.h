#pragma once

#include <chrono>
#include <memory>

#include "model/model.h"
#include "planner/profile.h"

namespace pd::planner {

struct Calibration {
  std::chrono::milliseconds
      budget{};          // roughly; a first call that loads the device's code is extra
  int layers = 0;        // how many of the model's the runner can run
  bool decodes = false;  // if so, single tokens are timed too
};

// Times finished work on an idle runner, and leaves it as it was. A slow device runs only a few
// layers, and its times are scaled. Throws Error if it fails, or as check_plausible does.
Profile calibrate(Runner& runner, const ModelSpec& spec, const Calibration& calibration);

// The model's first layers and a scrap of its vocabulary, which load in a moment. The last of those
// layers computes only its KV, so calibrate the others.
std::shared_ptr<const Model> slice_of(const std::shared_ptr<const Model>& model, int layers);

}  // namespace pd::planner

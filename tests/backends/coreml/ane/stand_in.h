#pragma once

#include <string>

#include "backends/coreml/ane/ane.h"
#include "backends/coreml/ane/stand_in/control.h"

// For tests that link pd_test_ane, which puts the stand-in and pd-ane-probe beside them.
namespace pd::test {

// Options for an `ane` device that runs on the stand-in for Core ML, with no KV check.
AneOptions stand_in_options();

// Waits for the stand-in's threads first.
stand_in::Counts stand_in_counts();

// One of the faults of stand_in/control.h, while this lives. No other thread may be at work when
// it is made or destroyed.
class StandInFault {
 public:
  explicit StandInFault(const std::string& fault);
  ~StandInFault();
  StandInFault(const StandInFault&) = delete;
  StandInFault& operator=(const StandInFault&) = delete;
};

}  // namespace pd::test

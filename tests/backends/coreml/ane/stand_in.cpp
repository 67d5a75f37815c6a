#include "backends/coreml/ane/stand_in.h"

#include <cstdlib>

#include "backends/coreml/ane/objc.h"
#include "base/companion.h"

namespace pd::test {

AneOptions stand_in_options() { return {.runtime = find_companion("coreml_stand_in.so")}; }

stand_in::Counts stand_in_counts() {
  stand_in::Counts counts;
  ane::ObjC(stand_in_options().runtime)
      .symbol<void(stand_in::Counts*)>("pd_stand_in_count")(&counts);
  return counts;
}

StandInFault::StandInFault(const std::string& fault) {
  ::setenv(stand_in::kFaultVariable, fault.c_str(), 1);
}

StandInFault::~StandInFault() { ::unsetenv(stand_in::kFaultVariable); }

}  // namespace pd::test

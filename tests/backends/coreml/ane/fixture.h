#pragma once

#include "backends/coreml/ane/stand_in.h"
#include "support/support.h"

namespace pd::test {

// Fails a test that breaks a rule of the stand-in's, or leaves one of its objects alive.
class StandInTest : public testing::Test {
 protected:
  void TearDown() override {
    const stand_in::Counts now = stand_in_counts();
    EXPECT_EQ(now.violations - before.violations, expected_violations);
    EXPECT_EQ(now.objects, before.objects);
  }

  const stand_in::Counts before = stand_in_counts();
  int expected_violations = 0;
  TempDir cache;
};

}  // namespace pd::test

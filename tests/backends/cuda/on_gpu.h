#pragma once

#include <gtest/gtest.h>

#include "backends/cuda/cuda.h"

namespace pd::test {

class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    const DeviceInfo info = make_cuda_backend()->devices().front();
    if (!info.available) GTEST_SKIP() << info.detail;
  }
};

}  // namespace pd::test

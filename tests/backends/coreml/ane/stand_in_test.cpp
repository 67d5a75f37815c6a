// The stand-in refuses what Apple's frameworks would, so passing against it means something.

#include "backends/coreml/ane/block.h"
#include "backends/coreml/ane/fixture.h"
#include "backends/coreml/ane/surface.h"

namespace pd::test {
namespace {

using ane::Id;

class StandIn : public StandInTest {
 protected:
  void expect_refused(const std::function<void()>& action) {
    EXPECT_ANY_THROW(action());
    EXPECT_EQ(stand_in_counts().violations - before.violations, ++expected_violations);
  }

  const ane::ObjC objc{stand_in_options().runtime};
};

TEST_F(StandIn, RefusesUnknownSelectorsAndWrongArguments) {
  const ane::Pool pool(objc);
  Id urls = objc.type("NSURL");
  expect_refused([&] { objc.send(objc.string("a"), "UTF8string"); });
  expect_refused([&] { objc.send(objc.string("a"), "stringWithUTF8String:", "b"); });
  expect_refused([&] { objc.send(urls, "fileURLWithPath:isDirectory:", "no NSString", true); });
  expect_refused([&] { objc.send(urls, "fileURLWithPath:isDirectory:", objc.numbers({1}), true); });
  expect_refused([&] { objc.dictionary({{"nil", nullptr}}); });
  EXPECT_THAT(error_of([&] { objc.type("MLModle"); }), testing::HasSubstr("no class MLModle"));
}

TEST_F(StandIn, RefusesFreedObjectsAndMissingPools) {
  expect_refused([&] { objc.string("no pool"); });
  Id freed = nullptr;
  {
    const ane::Pool pool(objc);
    freed = objc.string("gone with its pool");
  }
  expect_refused([&] { objc.text(freed); });
  const ane::Ref fresh = objc.adopt(objc.allocate("MLModelConfiguration"));
  expect_refused([&] { objc.send<void>(fresh.get(), "setComputeUnits:", ane::Integer{3}); });
}

TEST_F(StandIn, RefusesOtherComputeUnitsAndOtherBlocks) {
  const ane::Pool pool(objc);
  expect_refused([&] {
    objc.send(objc.type("MLModel"),
              "modelWithContentsOfURL:configuration:error:", objc.folder_url("a.mlmodelc"),
              objc.create("MLModelConfiguration").get(), static_cast<Id*>(nullptr));
  });
  const ane::Surface surface(objc, {2, 3});
  const auto call = [&](Id block) {
    objc.send<void>(surface.array(), "getBytesWithHandler:", block);
  };
  expect_refused([&] { ane::await_result(objc, call, [](Id) {}); });
}

TEST_F(StandIn, HoldsPixelBuffersToTheirLocksAndShapes) {
  const ane::Pool pool(objc);
  Id pixels = nullptr;
  const auto create = [&](Id attributes) {
    objc.symbol<int(Id, std::size_t, std::size_t, std::uint32_t, Id, Id*)>("CVPixelBufferCreate")(
        nullptr, 3, 2, 0x4C303068, attributes, &pixels);
  };
  expect_refused([&] { create(objc.dictionary({})); });
  create(objc.dictionary({{"IOSurfaceProperties", objc.dictionary({})}}));
  const ane::Ref owner = objc.adopt(pixels);
  const auto unlock = objc.symbol<int(Id, std::uint64_t)>("CVPixelBufferUnlockBaseAddress");
  expect_refused([&] { objc.symbol<void*(Id)>("CVPixelBufferGetBaseAddress")(pixels); });
  expect_refused([&] { unlock(pixels, 0); });

  const ane::Ref array = objc.adopt(objc.allocate("MLMultiArray"));
  const auto wrap = [&](const std::vector<ane::Integer>& shape) {
    objc.send(array.get(), "initWithPixelBuffer:shape:", pixels, objc.numbers(shape));
  };
  expect_refused([&] { wrap({3, 2}); });
  wrap({2, 3});
  EXPECT_GT(objc.integers(objc.send(array.get(), "strides")).front(), 3);

  objc.symbol<int(Id, std::uint64_t)>("CVPixelBufferLockBaseAddress")(pixels, 0);
  const auto call = [&](Id block) { objc.send<void>(array.get(), "getBytesWithHandler:", block); };
  expect_refused([&] { ane::with_bytes(objc, call, [](const void*, ane::Integer) {}); });
  unlock(pixels, 0);
}

}  // namespace
}  // namespace pd::test

#include "backends/coreml/ane/surface.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backends/coreml/ane/block.h"

namespace pd::ane {
namespace {

constexpr std::uint32_t kOneComponent16Half = 0x4C303068;
constexpr std::uint64_t kReadWrite = 0;
constexpr std::uint64_t kReadOnly = 1;

Id create_pixels(const ObjC& objc, std::size_t width, std::size_t height) {
  Id key = *objc.symbol<Id>("kCVPixelBufferIOSurfacePropertiesKey");
  Id attributes = objc.dictionary({{objc.text(key), objc.dictionary({})}});
  const auto create =
      objc.symbol<int(Id, std::size_t, std::size_t, std::uint32_t, Id, Id*)>("CVPixelBufferCreate");
  Id pixels = nullptr;
  if (const int status = create(nullptr, width, height, kOneComponent16Half, attributes, &pixels)) {
    fail(
        "cannot create an IOSurface of {} by {} (error {}); free some memory or use a smaller "
        "--context",
        width, height, status);
  }
  return pixels;
}

// Copies an array of any strides, of which `available` numbers may be read, in row-major order.
void gather(const std::uint16_t* from, Integer available, const std::vector<Integer>& shape,
            const std::vector<Integer>& strides, std::span<std::uint16_t> to) {
  bool valid = strides.size() == shape.size();
  Integer last = 0;
  for (std::size_t axis = 0; valid && axis < shape.size(); ++axis) {
    valid = strides[axis] >= 0;
    last += (shape[axis] - 1) * strides[axis];
  }
  if (!valid || last >= available) {
    fail("Core ML returned an array whose strides {} leave its memory; use another device",
         strides);
  }
  const Integer width = shape.back();
  for (Integer row = 0; row * width < std::ssize(to); ++row) {
    const std::uint16_t* first = from;
    Integer rest = row;
    for (std::size_t axis = shape.size() - 1; axis-- > 0; rest /= shape[axis]) {
      first += rest % shape[axis] * strides[axis];
    }
    for (Integer i = 0; i < width; ++i) to[row * width + i] = first[i * strides.back()];
  }
}

}  // namespace

// The pixels, whose rows may be padded, for as long as this lives.
class Surface::Lock {
 public:
  Lock(const Surface& surface, std::uint64_t flags) : surface_(surface), flags_(flags) {
    Id pixels = surface.pixels_.get();
    if (const int status = surface.lock_(pixels, flags)) {
      fail("cannot lock an IOSurface (error {}); free some memory", status);
    }
    first_ = static_cast<std::uint16_t*>(surface.base_address_(pixels));
    stride_ = surface.bytes_per_row_(pixels) / sizeof(std::uint16_t);
  }
  ~Lock() { surface_.unlock_(surface_.pixels_.get(), flags_); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  std::uint16_t* row(std::size_t index) const { return first_ + index * stride_; }

 private:
  const Surface& surface_;
  std::uint64_t flags_;
  std::uint16_t* first_;
  std::size_t stride_;
};

Surface::Surface(const ObjC& objc, std::vector<Integer> shape)
    : objc_(objc),
      shape_(std::move(shape)),
      pixels_(nullptr, objc.symbol<void(Id)>("CVPixelBufferRelease")),
      array_(objc.adopt(nullptr)),
      lock_(objc.symbol<int(Id, std::uint64_t)>("CVPixelBufferLockBaseAddress")),
      unlock_(objc.symbol<int(Id, std::uint64_t)>("CVPixelBufferUnlockBaseAddress")),
      base_address_(objc.symbol<void*(Id)>("CVPixelBufferGetBaseAddress")),
      bytes_per_row_(objc.symbol<std::size_t(Id)>("CVPixelBufferGetBytesPerRow")) {
  if (shape_.empty() || std::ranges::min(shape_) < 1) {
    fail("a Core ML package has an array of shape {}; export it again", shape_);
  }
  for (const Integer length : shape_) {
    rows_ *= width_;
    width_ = length;
  }
  pixels_.reset(create_pixels(objc, width_, rows_));
  {
    // The padding too: whole rows are read, and a NaN there could spread.
    const Lock lock(*this, kReadWrite);
    std::fill(lock.row(0), lock.row(rows_), 0);
  }
  Id lengths = objc.numbers(shape_);
  array_.reset(objc.send(objc.allocate("MLMultiArray"), "initWithPixelBuffer:shape:", pixels_.get(),
                         lengths));
  if (!array_) fail("Core ML refused an array of shape {}; use another device", shape_);
}

void Surface::write(Range columns, std::span<const std::uint16_t> from) {
  const Lock lock(*this, kReadWrite);
  for (std::size_t row = 0; row < rows_; ++row) {
    std::copy_n(&from[row * columns.size()], columns.size(), lock.row(row) + columns.begin);
  }
}

void Surface::read(Id returned, std::span<std::uint16_t> to) const {
  if (returned == array_.get()) {
    const Lock lock(*this, kReadOnly);
    for (std::size_t row = 0; row < rows_; ++row) {
      std::copy_n(lock.row(row), width_, &to[row * width_]);
    }
    return;
  }
  const std::vector<Integer> shape = objc_.integers(objc_.send(returned, "shape"));
  if (shape != shape_ || objc_.send<Integer>(returned, "dataType") != kFloat16) {
    fail("Core ML returned an array that is not f16 of shape {}; use another device", shape_);
  }
  const std::vector<Integer> strides = objc_.integers(objc_.send(returned, "strides"));
  with_bytes(
      objc_, [&](Id block) { objc_.send<void>(returned, "getBytesWithHandler:", block); },
      [&](const void* bytes, Integer size) {
        gather(static_cast<const std::uint16_t*>(bytes), size / 2, shape, strides, to);
      });
}

}  // namespace pd::ane

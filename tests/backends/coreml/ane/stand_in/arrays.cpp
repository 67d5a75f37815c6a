#include "backends/coreml/ane/stand_in/arrays.h"

#include <optional>

#include "base/types.h"

namespace pd::stand_in {
namespace {

using Memory = std::vector<std::uint16_t>;

struct Pixels {
  long width = 0;
  long height = 0;
  long stride = 0;
  Memory memory;
  std::optional<std::uint64_t> lock;  // its flags
  Memory when_locked;                 // for a read-only lock
};

struct Array {
  std::vector<long> shape;
  std::vector<long> strides;
  Memory memory;  // unless it holds "pixels"
};

constexpr std::uint64_t kReadOnly = 1;
constexpr int kAllocationFailed = -6662;
constexpr const char* kSurfaceKey = "IOSurfaceProperties";

Pixels& pixels_of(Id buffer) { return state<Pixels>(buffer, "CVPixelBuffer"); }
Array& array_of(Id array) { return state<Array>(array, "MLMultiArray"); }

Memory& memory_of(Id array) {
  const auto& held = object(array, "MLMultiArray").held;
  if (!held.contains("pixels")) return array_of(array).memory;
  Pixels& pixels = pixels_of(held.at("pixels"));
  if (pixels.lock) violation("an array was used while its pixel buffer was locked");
  return pixels.memory;
}

// Where each number lies, in row-major order.
std::vector<long> offsets_of(Id id) {
  const Array& array = array_of(id);
  std::vector<long> offsets = {0};
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    std::vector<long> finer;
    finer.reserve(offsets.size() * array.shape[axis]);
    for (const long offset : offsets) {
      for (long i = 0; i < array.shape[axis]; ++i)
        finer.push_back(offset + i * array.strides[axis]);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

Id init_with_pixels(Id self, Sel, Id buffer, Id lengths) {
  const Pixels& pixels = pixels_of(buffer);
  Array array = {numbers_of(lengths)};
  if (array.shape.empty()) violation("an array has no axes");
  array.strides.assign(array.shape.size(), 1);
  long rows = 1;
  for (std::size_t axis = array.shape.size() - 1; axis-- > 0; rows *= array.shape[axis]) {
    array.strides[axis] = rows * pixels.stride;
  }
  if (array.shape.back() != pixels.width || rows != pixels.height) {
    violation("an array's shape does not match its pixel buffer");
  }
  return initialise(self, array, {{"pixels", buffer}});
}

Id shape(Id self, Sel) { return make_numbers(array_of(self).shape); }
Id strides(Id self, Sel) { return make_numbers(array_of(self).strides); }

long data_type(Id self, Sel) {
  array_of(self);
  return kFloat16;
}

// The handler gets a copy, so that a sanitizer sees any use of the pointer afterwards.
void get_bytes(Id self, Sel, Id handler) {
  const Memory copy = memory_of(self);
  const long size = std::ssize(copy) * (fault("predict:short") ? 0 : 2);
  Block(handler, "r^vq")(static_cast<const void*>(copy.data()), size);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): Apple's names.
extern "C" {

Id kCVPixelBufferIOSurfacePropertiesKey = create("NSString", std::string(kSurfaceKey));

int CVPixelBufferCreate(Id allocator, std::size_t width, std::size_t height, std::uint32_t format,
                        Id attributes, Id* buffer) {
  constexpr std::uint32_t kHalf = 'L' << 24 | '0' << 16 | '0' << 8 | 'h';
  if (allocator || format != kHalf || width == 0 || height == 0) {
    violation("a pixel buffer must be of f16, not empty, and from the default allocator");
  }
  const auto& entries = entries_of(attributes);
  if (!entries.contains(kSurfaceKey)) violation("a pixel buffer has no IOSurface behind it");
  entries_of(entries.at(kSurfaceKey));
  if (fault("surface:fail")) return kAllocationFailed;
  Pixels pixels = {static_cast<long>(width), static_cast<long>(height)};
  pixels.stride = round_up(pixels.width + 1, 32L);
  pixels.memory.assign(pixels.stride * pixels.height, kNan);
  ++tally().surfaces;
  *buffer = create("CVPixelBuffer", std::move(pixels));
  return 0;
}

void CVPixelBufferRelease(Id buffer) {
  if (buffer && pixels_of(buffer).lock) violation("a pixel buffer was released while locked");
  release(buffer);
}

int CVPixelBufferLockBaseAddress(Id buffer, std::uint64_t flags) {
  Pixels& pixels = pixels_of(buffer);
  if (pixels.lock || flags > kReadOnly) violation("a pixel buffer was locked twice, or wrongly");
  pixels.lock = flags;
  if (flags == kReadOnly) pixels.when_locked = pixels.memory;
  return 0;
}

int CVPixelBufferUnlockBaseAddress(Id buffer, std::uint64_t flags) {
  Pixels& pixels = pixels_of(buffer);
  if (pixels.lock != flags) violation("a pixel buffer was not unlocked as it was locked");
  if (flags == kReadOnly && pixels.when_locked != pixels.memory) {
    violation("a pixel buffer was written under a read-only lock");
  }
  pixels.lock.reset();
  return 0;
}

void* CVPixelBufferGetBaseAddress(Id buffer) {
  if (!pixels_of(buffer).lock) violation("a pixel buffer's address was taken without its lock");
  return pixels_of(buffer).memory.data();
}

std::size_t CVPixelBufferGetBytesPerRow(Id buffer) { return 2 * pixels_of(buffer).stride; }
}
// NOLINTEND(readability-identifier-naming)

Methods array_methods() {
  return {{"-MLMultiArray initWithPixelBuffer:shape:", method(init_with_pixels)},
          {"-MLMultiArray shape", method(shape)},
          {"-MLMultiArray strides", method(strides)},
          {"-MLMultiArray dataType", method(data_type)},
          {"-MLMultiArray getBytesWithHandler:", method(get_bytes)}};
}

Id make_multi_array(const std::vector<long>& shape, bool spread) {
  Array array = {shape, shape};
  long stride = spread ? 2 : 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride = stride * shape[axis] + 3) {
    array.strides[axis] = stride;
  }
  array.memory.assign(stride, kNan);
  return make("MLMultiArray", std::move(array));
}

std::vector<long> shape_of(Id array) { return array_of(array).shape; }

std::vector<std::uint16_t> read_array(Id array) {
  const Memory& memory = memory_of(array);
  Memory numbers;
  for (const long offset : offsets_of(array)) numbers.push_back(memory[offset]);
  return numbers;
}

void write_array(Id array, const std::vector<std::uint16_t>& numbers) {
  Memory& memory = memory_of(array);
  auto number = numbers.begin();
  for (const long offset : offsets_of(array)) memory[offset] = *number++;
}

}  // namespace pd::stand_in

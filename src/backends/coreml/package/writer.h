#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "backends/coreml/package/program.h"

namespace pd::coreml {

// Makes a constant's numbers. That waits until they are written, so that a package can be measured
// without reading any weight, and written with only one in memory.
using Fill = std::function<void(std::byte* data)>;

struct Blob {
  std::uint64_t offset = 0;  // of its record
  TensorType type;
  Fill fill;
};

// A package that is ready to be written.
struct Draft {
  std::vector<Program> functions;
  std::vector<Blob> blobs;  // which they share, in the order of their offsets

  std::uint64_t weight_file_bytes() const;
  std::uint64_t bytes() const;  // of all its files
};

// Tells `wrote` of each further run of bytes. Throws Error, and leaves what it had written.
void write_package(
    const Draft& draft, const std::filesystem::path& folder,
    const std::function<void(std::uint64_t bytes)>& wrote = [](std::uint64_t) {});

}  // namespace pd::coreml

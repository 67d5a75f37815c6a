#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <map>
#include <string>

#include "base/numbers.h"

namespace pd::test {

struct StoredTensor {
  std::string shape;  // such as "3,2"
  std::string bytes;
  std::string dtype = "F16";
};
using StoredTensors = std::map<std::string, StoredTensor>;

// Holds 0, 1, 2 and so on.
inline StoredTensor counting(std::string shape, int count, DType type = DType::kF16) {
  std::string bytes(count * size_of(type), '\0');
  for (int i = 0; i < count; ++i) {
    const auto value = static_cast<float>(i);
    convert(&value, DType::kF32, &bytes[i * size_of(type)], type, 1);
  }
  return {std::move(shape), bytes,
          type == DType::kF16   ? "F16"
          : type == DType::kF32 ? "F32"
                                : "BF16"};
}

struct SafetensorsFile {
  explicit SafetensorsFile(const StoredTensors& tensors) {
    for (const auto& [name, stored] : tensors) {
      header +=
          fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name,
                      stored.dtype, stored.shape, data.size(), data.size() + stored.bytes.size());
      data += stored.bytes;
    }
    header += header.size() % 2 == 0 ? "}" : "} ";  // so that the tensors start at odd addresses
  }

  std::string bytes() const {
    const std::uint64_t size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
  }

  std::string header = R"({"__metadata__":null)";
  std::string data;
};

}  // namespace pd::test

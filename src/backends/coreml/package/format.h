#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "backends/coreml/package/program.h"

// The bytes of a package: its files, the weight file's records, and the model's protobuf fields.
namespace pd::coreml {

inline constexpr const char* kManifestFile = "Manifest.json";
inline constexpr const char* kModelFile = "Data/com.apple.CoreML/model.mlmodel";
inline constexpr const char* kWeightFile = "Data/com.apple.CoreML/weights/weight.bin";

// Specification versions. The later is needed for several functions, and for Op::values.
inline constexpr int kMacOs14 = 8;
inline constexpr int kMacOs15 = 9;
constexpr std::string_view opset_of(int version) {
  return version == kMacOs14 ? "CoreML7" : "CoreML8";
}
inline constexpr std::string_view kBlobFileName = "@model_path/weights/weight.bin";
inline constexpr int kF16Array = 65552;  // a feature's data type

// The contents of kModelFile, in the earliest version that will do.
std::string encode_model(const std::vector<Program>& functions);
// Throws Error. Values in the weight file are not looked at.
std::vector<Program> decode_model(std::string_view bytes);

// The weight file is a header, then for each blob a record and its data. Records are aligned.
inline constexpr std::uint64_t kBlobAlignment = 64;

struct WeightHeader {
  static constexpr std::uint32_t kVersion = 2;

  std::uint32_t blobs = 0;
  std::uint32_t version = kVersion;
  std::array<std::uint64_t, 7> unused{};
};

struct BlobRecord {
  static constexpr std::uint32_t kSentinel = 0xDEADBEEF;

  std::uint32_t sentinel = kSentinel;
  std::uint32_t type = 0;
  std::uint64_t bytes = 0;
  std::uint64_t data = 0;        // from the start of the file
  std::uint64_t spare_bits = 0;  // in the last byte
  std::array<std::uint64_t, 4> unused{};
};

static_assert(sizeof(WeightHeader) == kBlobAlignment && sizeof(BlobRecord) == kBlobAlignment);
static_assert(std::endian::native == std::endian::little);

// 0 for what a blob cannot hold.
constexpr std::uint32_t blob_type(Element element) {
  if (element == Element::kF16) return 1;
  if (element == Element::kUint8) return 3;
  if (element == Element::kInt8) return 4;
  return element == Element::kUint4 ? 11 : 0;
}
// Both are only for what it can.
inline std::size_t bits_of(const TensorType& type) {
  const int each = type.element == Element::kF16 ? 16 : type.element == Element::kUint4 ? 4 : 8;
  return count_of(type.shape) * each;
}
inline std::size_t bytes_of(const TensorType& type) { return (bits_of(type) + 7) / 8; }

// Field numbers, by the names of Apple's messages.
namespace field {

struct MapEntry {
  enum { kKey = 1, kValue = 2 };
};
struct Model {
  enum { kVersion = 1, kDescription = 2, kProgram = 502 };
};
struct ModelDescription {
  enum { kInput = 1, kOutput = 10, kFunctions = 20, kDefaultFunction = 21 };
};
struct FunctionDescription {
  enum { kName = 1, kInput = 2, kOutput = 3 };
};
struct FeatureDescription {
  enum { kName = 1, kType = 3 };
};
struct FeatureType {
  enum { kMultiArray = 5 };
};
struct ArrayFeatureType {
  enum { kShape = 1, kDataType = 2 };
};
struct Program {
  enum { kVersion = 1, kFunctions = 2 };
};
struct Function {
  enum { kInputs = 1, kOpset = 2, kBlocks = 3 };
};
struct Block {
  enum { kOutputs = 2, kOperations = 3 };
};
struct Operation {
  enum { kType = 1, kInputs = 2, kOutputs = 3, kAttributes = 5 };
};
struct Argument {
  enum { kBindings = 1 };
};
struct Binding {
  enum { kName = 1, kValue = 2 };
};
struct NamedValueType {
  enum { kName = 1, kType = 2 };
};
struct ValueType {
  enum { kTensor = 1 };
};
struct TensorType {
  enum { kDataType = 1, kRank = 2, kDimensions = 3 };
};
struct Dimension {
  enum { kConstant = 1, kSize = 1 };
};
struct Value {
  enum { kType = 2, kImmediate = 3, kBlob = 5 };
};
struct ImmediateValue {
  enum { kTensor = 1 };
};
struct BlobFileValue {
  enum { kFileName = 1, kOffset = 2 };
};
// Each kind is a message that holds its data in kValues.
struct TensorValue {
  enum { kInts = 2, kBools = 3, kStrings = 4, kBytes = 7, kValues = 1 };
};

constexpr int tensor_value(Element element) {
  if (element == Element::kInt32) return TensorValue::kInts;
  if (element == Element::kBool) return TensorValue::kBools;
  return element == Element::kString ? TensorValue::kStrings : TensorValue::kBytes;
}

}  // namespace field
}  // namespace pd::coreml

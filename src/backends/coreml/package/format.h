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

inline constexpr int kSpecificationVersion = 8;  // macOS 14
inline constexpr std::string_view kOpset = "CoreML7";
inline constexpr std::string_view kFunction = "main";
inline constexpr std::string_view kBlobFileName = "@model_path/weights/weight.bin";
inline constexpr int kF16Array = 65552;  // a feature's data type

// The contents of kModelFile.
std::string encode_model(const Program& program);
// Throws Error. Values in the weight file are not looked at.
Program decode_model(std::string_view bytes);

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
  std::uint64_t data = 0;  // from the start of the file
  std::array<std::uint64_t, 5> unused{};
};

static_assert(sizeof(WeightHeader) == kBlobAlignment && sizeof(BlobRecord) == kBlobAlignment);
static_assert(std::endian::native == std::endian::little);

// Both are for kF16 and kInt8 only.
constexpr std::uint32_t blob_type(Element element) { return element == Element::kF16 ? 1 : 4; }
inline std::size_t bytes_of(const TensorType& type) {
  return count_of(type.shape) * (type.element == Element::kF16 ? 2 : 1);
}

// Field numbers, by the names of Apple's messages.
namespace field {

struct MapEntry {
  enum { kKey = 1, kValue = 2 };
};
struct Model {
  enum { kVersion = 1, kDescription = 2, kProgram = 502 };
};
struct ModelDescription {
  enum { kInput = 1, kOutput = 10 };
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
  enum { kName = 1 };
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

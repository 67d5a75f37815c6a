#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

// The part of Core ML's ML Program format that our packages use, in memory.
namespace pd::coreml {

using Shape = std::vector<int>;  // empty for a scalar

inline constexpr int kMaxRank = 6;  // that of a palette
inline constexpr std::size_t kMaxElements = std::size_t{1} << 30;

// Throws Error for an empty axis, or a shape beyond kMaxRank or kMaxElements.
std::size_t count_of(const Shape& shape);
// Such as "[1, 576, 1, 128]".
std::string to_string(const Shape& shape);

// The numbers are the format's own.
enum class Element {
  kBool = 1,
  kString = 2,
  kF16 = 10,
  kInt8 = 21,
  kInt32 = 23,
  kUint8 = 31,
  kUint4 = 35,  // two in a byte, the first in its low bits
};

struct TensorType {
  Element element = Element::kF16;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

// A constant. Its element type says which member holds it.
struct Value {
  TensorType type;
  std::vector<int> ints;              // kInt32 and kBool
  std::string bytes;                  // the rest, unless they are in a blob
  std::optional<std::uint64_t> blob;  // where its record starts in the weight file
};

struct Variable {
  std::string name;
  TensorType type;

  bool operator==(const Variable&) const = default;
};

struct Op {
  std::string type;                                        // such as "conv" or "const"
  std::map<std::string, std::vector<std::string>> inputs;  // variables' names, by parameter
  Variable output;
  std::map<std::string, Value> attributes;  // all but "name", which repeats the output's
  std::map<std::string, Value> values;      // parameters that are given in place, from macOS 15 on
};

inline constexpr const char* kOnlyFunction = "main";

// One function of a package. Its inputs and outputs are f16 arrays.
struct Program {
  std::string name = kOnlyFunction;
  std::vector<Variable> inputs;
  std::vector<Variable> outputs;
  std::vector<Op> ops;  // each variable is defined before it is used
};

}  // namespace pd::coreml

#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "backends/coreml/package/reader.h"
#include "backends/coreml/sim/kernels.h"

namespace pd::coreml::sim {

// An f16 constant, an int8 one with a scale for each slice of axis 0, or one of indices into a
// palette. It views its package.
class Constant {
 public:
  static bool defined_by(const Op& op);
  // Throws Error unless `op` is a well-formed constant whose result is f16.
  Constant(const Package& package, const Op& op);

  const Shape& shape() const { return shape_; }
  // One slice of axis 0. Its numbers must be finite.
  void read_row(const Kernels& kernels, std::size_t row, float* out) const;
  std::vector<float> read_all() const;

 private:
  Shape shape_;
  const std::byte* data_ = nullptr;
  std::size_t row_size_ = 0;
  std::vector<float> scales_;  // only for int8
  std::vector<float> palette_;
  std::int8_t zero_point_ = 0;
};

struct Definition {
  TensorType type;
  const Op* op = nullptr;  // null for an input of the program
};
using Definitions = std::map<std::string, Definition>;

// One op's parameters. Each function throws Error if the parameter is missing or of another kind.
class Parameters {
 public:
  Parameters(const Package& package, const Definitions& definitions, const Op& op)
      : package_(package), definitions_(definitions), op_(op) {}

  bool has(const std::string& name) const { return op_.inputs.contains(name); }

  // These two make f16 tensors the op's next operands, and return their shapes.
  Shape tensor(const std::string& name);
  std::vector<Shape> tensors(const std::string& name);

  // The rest must be constants.
  Constant constant(const std::string& name);
  std::vector<int> integers(const std::string& name) {
    return value(name, Element::kInt32, 1).ints;
  }
  std::vector<int> flags(const std::string& name) { return value(name, Element::kBool, 1).ints; }
  int integer(const std::string& name) { return value(name, Element::kInt32, 0).ints[0]; }
  bool flag(const std::string& name) { return value(name, Element::kBool, 0).ints[0] != 0; }
  std::string text(const std::string& name) { return value(name, Element::kString, 0).bytes; }

  // The operands' names. Throws Error if the op has a parameter that was never asked for.
  std::vector<std::string> finish() const;

 private:
  const std::vector<std::string>& bindings(const std::string& name);
  const Op& constant_op(const std::string& name);
  const Value& value(const std::string& name, Element element, int rank);

  const Package& package_;
  const Definitions& definitions_;
  const Op& op_;
  std::set<std::string> asked_;
  std::vector<std::string> operands_;
};

// An axis of `shape`, which counts from the end if it is negative. Throws Error.
int checked_axis(int axis, const Shape& shape);

}  // namespace pd::coreml::sim

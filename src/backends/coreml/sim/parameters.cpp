#include "backends/coreml/sim/parameters.h"

#include "base/error.h"
#include "base/numbers.h"

namespace pd::coreml::sim {
namespace {

const Value& attribute(const Op& op, const std::string& name, const TensorType& type) {
  const auto& given = op.type == "constexpr_lut_to_dense" ? op.values : op.attributes;
  const auto found = given.find(name);
  if (found == given.end()) fail("attribute {} of {} is missing", name, op.output.name);
  if (found->second.type != type) {
    fail("attribute {} of {} has the wrong type or shape", name, op.output.name);
  }
  return found->second;
}

}  // namespace

bool Constant::defined_by(const Op& op) {
  return op.type == "const" || op.type == "constexpr_affine_dequantize" ||
         op.type == "constexpr_lut_to_dense";
}

Constant::Constant(const Package& package, const Op& op) : shape_(op.output.type.shape) {
  if (op.output.type.element != Element::kF16) fail("{} is not f16", op.output.name);
  const int rows = shape_.empty() ? 1 : shape_[0];
  row_size_ = count_of(shape_) / rows;
  if (op.type == "const") {
    data_ = package.data(attribute(op, "val", op.output.type)).data();
    return;
  }
  if (op.type == "constexpr_lut_to_dense") {
    const auto indices = op.values.find("indices");
    const bool narrow =
        indices != op.values.end() && indices->second.type.element == Element::kUint4;
    const int size = narrow ? 16 : 256;
    data_ =
        package.data(attribute(op, "indices", {narrow ? Element::kUint4 : Element::kUint8, shape_}))
            .data();
    palette_.resize(size);
    convert(package.data(attribute(op, "lut", {Element::kF16, {1, 1, 1, 1, size, 1}})).data(),
            DType::kF16, palette_.data(), DType::kF32, size);
    return;
  }
  if (attribute(op, "axis", {Element::kInt32}).ints[0] != 0)
    fail("only scales along axis 0 are simulated");
  data_ = package.data(attribute(op, "quantized_data", {Element::kInt8, shape_})).data();
  const std::byte zero_point = package.data(attribute(op, "zero_point", {Element::kInt8}))[0];
  zero_point_ = static_cast<std::int8_t>(zero_point);
  const std::byte* scales = package.data(attribute(op, "scale", {Element::kF16, {rows}})).data();
  scales_.resize(rows);
  convert(scales, DType::kF16, scales_.data(), DType::kF32, rows);
}

void Constant::read_row(const Kernels& kernels, std::size_t row, float* out) const {
  if (!palette_.empty()) {
    const auto* indices = reinterpret_cast<const std::uint8_t*>(data_);
    for (std::size_t at = row * row_size_; at < (row + 1) * row_size_; ++at)
      *out++ = palette_[palette_.size() == 16 ? indices[at / 2] >> at % 2 * 4 & 15 : indices[at]];
    return;
  }
  if (scales_.empty()) return kernels.widen(data_ + 2 * row * row_size_, out, row_size_);
  const auto* levels = reinterpret_cast<const std::int8_t*>(data_) + row * row_size_;
  const float scale = scales_[row];
  for (std::size_t i = 0; i < row_size_; ++i)
    out[i] = static_cast<float>(levels[i] - zero_point_) * scale;
  kernels.round(out, row_size_, kF16Limit);
}

std::vector<float> Constant::read_all() const {
  std::vector<float> values(count_of(shape_));
  const Kernels kernels = best_kernels();
  for (std::size_t row = 0; row * row_size_ < values.size(); ++row)
    read_row(kernels, row, &values[row * row_size_]);
  return values;
}

const std::vector<std::string>& Parameters::bindings(const std::string& name) {
  if (!has(name) || op_.inputs.at(name).empty()) fail("parameter {} is missing", name);
  asked_.insert(name);
  return op_.inputs.at(name);
}

std::vector<Shape> Parameters::tensors(const std::string& name) {
  std::vector<Shape> shapes;
  for (const std::string& variable : bindings(name)) {
    const TensorType& type = definitions_.at(variable).type;
    if (type.element != Element::kF16) fail("parameter {} is not f16", name);
    shapes.push_back(type.shape);
    operands_.push_back(variable);
  }
  return shapes;
}

Shape Parameters::tensor(const std::string& name) {
  const std::vector<Shape> shapes = tensors(name);
  if (shapes.size() != 1) fail("parameter {} is a list", name);
  return shapes[0];
}

const Op& Parameters::constant_op(const std::string& name) {
  const std::vector<std::string>& variables = bindings(name);
  const Op* op = definitions_.at(variables[0]).op;
  if (variables.size() != 1 || !op || !Constant::defined_by(*op))
    fail("parameter {} is not a constant", name);
  return *op;
}

Constant Parameters::constant(const std::string& name) { return {package_, constant_op(name)}; }

const Value& Parameters::value(const std::string& name, Element element, int rank) {
  const Op& op = constant_op(name);
  const TensorType& type = op.output.type;
  if (type.element != element || type.shape.size() != rank)
    fail("parameter {} has the wrong type or rank", name);
  return attribute(op, "val", type);
}

std::vector<std::string> Parameters::finish() const {
  if (!op_.values.empty()) fail("parameters that are given in place are not simulated");
  for (const auto& input : op_.inputs) {
    if (!asked_.contains(input.first)) fail("parameter {} is unknown", input.first);
  }
  return operands_;
}

int checked_axis(int axis, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  if (axis < -rank || axis >= rank) fail("shape {} has no axis {}", to_string(shape), axis);
  return axis < 0 ? axis + rank : axis;
}

}  // namespace pd::coreml::sim

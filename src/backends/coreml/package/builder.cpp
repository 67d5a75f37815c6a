#include "backends/coreml/package/builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "backends/coreml/package/format.h"
#include "base/numbers.h"

namespace pd::coreml {
namespace {

// As in Apple's exporter, smaller tensors stay in the model file.
constexpr std::size_t kMinBlobElements = 10;

}  // namespace

Variable Builder::emit(Op op) {
  count_of(op.output.type.shape);
  op.output.name = fmt::format("{}_{}_{}", scope_, op.type, program_.ops.size());
  return program_.ops.emplace_back(std::move(op)).output;
}

Variable Builder::emit(const std::string& type, Arguments inputs, const Shape& shape) {
  return emit({type, std::move(inputs), {.type = {Element::kF16, shape}}});
}

Value Builder::store(const TensorType& type, Fill fill) {
  Value value = {type};
  if (count_of(type.shape) < kMinBlobElements) {
    value.bytes.resize(bytes_of(type));
    fill(reinterpret_cast<std::byte*>(value.bytes.data()));
  } else {
    value.blob = round_up(draft_.weight_file_bytes(), kBlobAlignment);
    draft_.blobs.push_back({*value.blob, type, std::move(fill)});
  }
  return value;
}

std::string Builder::parameter(const Value& value) {
  std::string& name =
      parameters_[fmt::format("{}{}{}{}", static_cast<int>(value.type.element),
                              to_string(value.type.shape), to_string(value.ints), value.bytes)];
  if (name.empty()) name = emit({"const", {}, {.type = value.type}, {{"val", value}}}).name;
  return name;
}

std::string Builder::integer(int value) { return parameter({{Element::kInt32}, {value}}); }

std::string Builder::integers(const std::vector<int>& values) {
  return parameter({{Element::kInt32, {static_cast<int>(values.size())}}, values});
}

std::string Builder::flag(bool value) { return parameter({{Element::kBool}, {value ? 1 : 0}}); }

Variable Builder::input(const std::string& name, const Shape& shape) {
  Variable variable = {name, {Element::kF16, shape}};
  std::vector<Variable>& inputs = program_.inputs;
  if (std::ranges::find(inputs, variable) == inputs.end()) inputs.push_back(variable);
  return variable;
}

Variable Builder::output(const Variable& result, const std::string& name) {
  for (Op& op : program_.ops | std::views::reverse) {
    for (auto& [parameter, names] : op.inputs) std::ranges::replace(names, result.name, name);
    if (op.output.name != result.name) continue;
    op.output.name = name;
    break;
  }
  return program_.outputs.emplace_back(Variable{name, result.type});
}

Draft Builder::finish() {
  draft_.functions.push_back(std::move(program_));
  return std::move(draft_);
}

Variable Builder::scalar(float value) {
  const Value stored =
      store({}, [value](std::byte* data) { convert(&value, DType::kF32, data, DType::kF16, 1); });
  return {parameter(stored), stored.type};
}

Variable Builder::constant(const Shape& shape, Fill f16) {
  const TensorType type = {Element::kF16, shape};
  return emit({"const", {}, {.type = type}, {{"val", store(type, std::move(f16))}}});
}

Variable Builder::quantized(const Shape& shape, Fill int8, Fill f16_scales) {
  Op op = {"constexpr_affine_dequantize", {}, {.type = {Element::kF16, shape}}};
  op.attributes["quantized_data"] = store({Element::kInt8, shape}, std::move(int8));
  op.attributes["zero_point"] = {.type = {Element::kInt8}, .bytes = std::string(1, '\0')};
  op.attributes["scale"] = store({Element::kF16, {shape[0]}}, std::move(f16_scales));
  op.attributes["axis"] = {{Element::kInt32}, {0}};
  return emit(std::move(op));
}

Variable Builder::palettised(const Shape& shape, int bits, Fill indices, Fill f16_palette) {
  Op op = {"constexpr_lut_to_dense", {}, {.type = {Element::kF16, shape}}};
  op.values["indices"] =
      store({bits == 4 ? Element::kUint4 : Element::kUint8, shape}, std::move(indices));
  op.values["lut"] = store({Element::kF16, {1, 1, 1, 1, 1 << bits, 1}}, std::move(f16_palette));
  return emit(std::move(op));
}

Variable Builder::conv(const Variable& x, const Variable& weight, const Variable* bias) {
  Arguments inputs = {{"x", {x.name}},
                      {"weight", {weight.name}},
                      {"strides", {integers({1, 1})}},
                      {"pad_type", {parameter({.type = {Element::kString}, .bytes = "valid"})}},
                      {"pad", {integers({0, 0, 0, 0})}},
                      {"dilations", {integers({1, 1})}},
                      {"groups", {integer(x.type.shape[1] / weight.type.shape[1])}}};
  if (bias) inputs["bias"] = {bias->name};
  Shape shape = x.type.shape;
  shape[1] = weight.type.shape[0];
  shape[3] -= weight.type.shape[3] - 1;
  return emit("conv", std::move(inputs), shape);
}

Variable Builder::matmul(const Variable& x, bool transpose_x, const Variable& y, bool transpose_y) {
  const Shape& a = x.type.shape;
  const Shape& b = y.type.shape;
  return emit(
      "matmul",
      {{"x", {x.name}},
       {"y", {y.name}},
       {"transpose_x", {flag(transpose_x)}},
       {"transpose_y", {flag(transpose_y)}}},
      {std::max(a[0], b[0]), std::max(a[1], b[1]), a[transpose_x ? 3 : 2], b[transpose_y ? 2 : 3]});
}

Variable Builder::unary(const std::string& type, const Variable& x) {
  return emit(type, {{"x", {x.name}}}, x.type.shape);
}

Variable Builder::binary(const std::string& type, const Variable& x, const Variable& y) {
  Shape shape = x.type.shape;
  for (std::size_t axis = 0; axis < y.type.shape.size(); ++axis)
    shape[axis] = std::max(shape[axis], y.type.shape[axis]);
  return emit(type, {{"x", {x.name}}, {"y", {y.name}}}, shape);
}

Variable Builder::reduce_max(const Variable& x, const std::vector<int>& axes) {
  Shape shape = x.type.shape;
  for (const int axis : axes) shape[axis] = 1;
  return emit("reduce_max",
              {{"x", {x.name}}, {"axes", {integers(axes)}}, {"keep_dims", {flag(true)}}}, shape);
}

Variable Builder::softmax(const Variable& x, int axis) {
  return emit("softmax", {{"x", {x.name}}, {"axis", {integer(axis)}}}, x.type.shape);
}

Variable Builder::layer_norm(const Variable& x, int axis, float epsilon) {
  return emit("layer_norm",
              {{"x", {x.name}}, {"axes", {integers({axis})}}, {"epsilon", {scalar(epsilon).name}}},
              x.type.shape);
}

Variable Builder::concat(const std::vector<Variable>& parts, int axis) {
  if (parts.size() == 1) return parts[0];
  Arguments inputs = {{"axis", {integer(axis)}}, {"interleave", {flag(false)}}};
  Shape shape = parts[0].type.shape;
  shape[axis] = 0;
  for (const Variable& part : parts) {
    inputs["values"].push_back(part.name);
    shape[axis] += part.type.shape[axis];
  }
  return emit("concat", std::move(inputs), shape);
}

Variable Builder::slice(const Variable& x, int axis, Range range) {
  Shape shape = x.type.shape;
  if (range.size() == shape[axis]) return x;
  const int rank = static_cast<int>(shape.size());
  std::vector<int> begin(rank, 0);
  std::vector<int> end = shape;
  begin[axis] = range.begin;
  end[axis] = range.end;
  shape[axis] = range.size();
  const std::string unmasked = parameter({{Element::kBool, {rank}}, std::vector<int>(rank, 0)});
  return emit("slice_by_index",
              {{"x", {x.name}},
               {"begin", {integers(begin)}},
               {"end", {integers(end)}},
               {"stride", {integers(std::vector<int>(rank, 1))}},
               {"begin_mask", {unmasked}},
               {"end_mask", {unmasked}},
               {"squeeze_mask", {unmasked}}},
              shape);
}

Variable Builder::reshape(const Variable& x, const Shape& shape) {
  return emit("reshape", {{"x", {x.name}}, {"shape", {integers(shape)}}}, shape);
}

}  // namespace pd::coreml

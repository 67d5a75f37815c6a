#include <algorithm>

#include "backends/coreml/package/format.h"
#include "backends/coreml/package/protobuf.h"

namespace pd::coreml {
namespace {

ProtoWriter wrap(int field, const ProtoWriter& inner) {
  return ProtoWriter().message(field, inner);
}

ProtoWriter encode(const TensorType& type) {
  ProtoWriter tensor;
  tensor.number(field::TensorType::kDataType, static_cast<int>(type.element));
  if (!type.shape.empty()) tensor.number(field::TensorType::kRank, type.shape.size());
  for (const int size : type.shape) {
    tensor.message(
        field::TensorType::kDimensions,
        wrap(field::Dimension::kConstant, ProtoWriter().number(field::Dimension::kSize, size)));
  }
  return wrap(field::ValueType::kTensor, tensor);
}

ProtoWriter encode(const Variable& variable) {
  return ProtoWriter()
      .bytes(field::NamedValueType::kName, variable.name)
      .message(field::NamedValueType::kType, encode(variable.type));
}

ProtoWriter encode(const Value& value) {
  ProtoWriter out;
  out.message(field::Value::kType, encode(value.type));
  if (value.blob) {
    return out.message(field::Value::kBlob,
                       ProtoWriter()
                           .bytes(field::BlobFileValue::kFileName, kBlobFileName)
                           .number(field::BlobFileValue::kOffset, *value.blob));
  }
  const Element element = value.type.element;
  ProtoWriter data;
  if (element == Element::kInt32 || element == Element::kBool) {
    data.packed(field::TensorValue::kValues, value.ints);
  } else {
    data.bytes(field::TensorValue::kValues, value.bytes);
  }
  return out.message(field::Value::kImmediate, wrap(field::ImmediateValue::kTensor,
                                                    wrap(field::tensor_value(element), data)));
}

ProtoWriter encode(const Op& op) {
  ProtoWriter out;
  out.bytes(field::Operation::kType, op.type);
  for (const auto& [parameter, names] : op.inputs) {
    ProtoWriter argument;
    for (const std::string& name : names) {
      argument.message(field::Argument::kBindings,
                       ProtoWriter().bytes(field::Binding::kName, name));
    }
    out.entry(field::Operation::kInputs, parameter, argument);
  }
  for (const auto& [parameter, value] : op.values) {
    out.entry(field::Operation::kInputs, parameter,
              wrap(field::Argument::kBindings, wrap(field::Binding::kValue, encode(value))));
  }
  out.message(field::Operation::kOutputs, encode(op.output));
  out.entry(field::Operation::kAttributes, "name",
            encode(Value{.type = {Element::kString}, .bytes = op.output.name}));
  for (const auto& [name, value] : op.attributes) {
    out.entry(field::Operation::kAttributes, name, encode(value));
  }
  return out;
}

ProtoWriter describe(const Variable& variable) {
  ProtoWriter array;
  array.packed(field::ArrayFeatureType::kShape, variable.type.shape);
  array.number(field::ArrayFeatureType::kDataType, kF16Array);
  return ProtoWriter()
      .bytes(field::FeatureDescription::kName, variable.name)
      .message(field::FeatureDescription::kType, wrap(field::FeatureType::kMultiArray, array));
}

void describe(const Program& program, int input_field, int output_field, ProtoWriter& out) {
  for (const Variable& input : program.inputs) out.message(input_field, describe(input));
  for (const Variable& output : program.outputs) out.message(output_field, describe(output));
}

ProtoWriter describe(const std::vector<Program>& functions) {
  using Whole = field::ModelDescription;
  using One = field::FunctionDescription;
  ProtoWriter description;
  if (functions.size() == 1) {
    describe(functions.front(), Whole::kInput, Whole::kOutput, description);
    return description;
  }
  for (const Program& function : functions) {
    ProtoWriter one;
    describe(function, One::kInput, One::kOutput, one.bytes(One::kName, function.name));
    description.message(Whole::kFunctions, one);
  }
  return description.bytes(Whole::kDefaultFunction, functions.front().name);
}

ProtoWriter encode(const Program& program, std::string_view opset) {
  ProtoWriter function;
  ProtoWriter block;
  for (const Variable& input : program.inputs)
    function.message(field::Function::kInputs, encode(input));
  for (const Variable& output : program.outputs) block.bytes(field::Block::kOutputs, output.name);
  for (const Op& op : program.ops) block.message(field::Block::kOperations, encode(op));
  return function.bytes(field::Function::kOpset, opset)
      .entry(field::Function::kBlocks, opset, block);
}

}  // namespace

std::string encode_model(const std::vector<Program>& functions) {
  const bool has_values =
      std::ranges::any_of(functions.front().ops, [](const Op& op) { return !op.values.empty(); });
  const int version = functions.size() > 1 || has_values ? kMacOs15 : kMacOs14;
  ProtoWriter program;
  program.number(field::Program::kVersion, 1);
  for (const Program& function : functions)
    program.entry(field::Program::kFunctions, function.name, encode(function, opset_of(version)));
  return ProtoWriter()
      .number(field::Model::kVersion, version)
      .message(field::Model::kDescription, describe(functions))
      .message(field::Model::kProgram, program)
      .data();
}

}  // namespace pd::coreml

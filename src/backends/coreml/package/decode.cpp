#include <algorithm>

#include "backends/coreml/package/format.h"
#include "backends/coreml/package/protobuf.h"
#include "base/error.h"

namespace pd::coreml {
namespace {

// The value of a map that must hold `key` and nothing else.
ProtoReader only_entry(const ProtoReader& message, int map, std::string_view key) {
  const std::vector<ProtoReader> entries = message.messages(map);
  if (entries.size() != 1 || entries[0].bytes(field::MapEntry::kKey) != key) {
    fail("the program must have exactly one \"{}\"", key);
  }
  return entries[0].message(field::MapEntry::kValue);
}

std::string decode_name(std::string_view name) {
  const auto starts = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
  };
  const auto follows = [&](char c) { return starts(c) || (c >= '0' && c <= '9') || c == '@'; };
  if (name.empty() || !starts(name[0]) || !std::ranges::all_of(name, follows)) {
    fail("a name in the program is not an identifier");
  }
  return std::string(name);
}

Element decode_element(std::uint64_t code) {
  for (const Element element : {Element::kBool, Element::kString, Element::kF16, Element::kInt8,
                                Element::kInt32, Element::kUint8, Element::kUint4}) {
    if (code == static_cast<std::uint64_t>(element)) return element;
  }
  fail("data type {} is not supported", code);
}

TensorType decode_type(const ProtoReader& value_type) {
  const ProtoReader tensor = value_type.message(field::ValueType::kTensor);
  TensorType type = {decode_element(tensor.number(field::TensorType::kDataType))};
  for (const ProtoReader& axis : tensor.messages(field::TensorType::kDimensions)) {
    const std::uint64_t size =
        axis.message(field::Dimension::kConstant).number(field::Dimension::kSize);
    if (size > kMaxElements) fail("an axis of {} elements is too long", size);
    type.shape.push_back(static_cast<int>(size));
  }
  count_of(type.shape);
  if (tensor.number(field::TensorType::kRank) != type.shape.size()) {
    fail("a tensor's rank disagrees with its shape {}", to_string(type.shape));
  }
  return type;
}

Variable decode_variable(const ProtoReader& message) {
  return {decode_name(message.bytes(field::NamedValueType::kName)),
          decode_type(message.message(field::NamedValueType::kType))};
}

Value decode_value(const ProtoReader& message) {
  Value value = {decode_type(message.message(field::Value::kType))};
  const Element element = value.type.element;
  const bool numbers = blob_type(element) != 0;
  if (message.has(field::Value::kBlob)) {
    const ProtoReader blob = message.message(field::Value::kBlob);
    if (!numbers || blob.bytes(field::BlobFileValue::kFileName) != kBlobFileName) {
      fail("a constant names a blob that cannot be in the weight file");
    }
    value.blob = blob.number(field::BlobFileValue::kOffset);
    return value;
  }
  const ProtoReader data = message.message(field::Value::kImmediate)
                               .message(field::ImmediateValue::kTensor)
                               .message(field::tensor_value(element));
  bool fits = false;
  if (numbers || element == Element::kString) {
    value.bytes = data.bytes(field::TensorValue::kValues);
    fits = numbers ? value.bytes.size() == bytes_of(value.type) : value.type.shape.empty();
  } else {
    value.ints = data.packed(field::TensorValue::kValues);
    fits = value.ints.size() == count_of(value.type.shape);
  }
  if (!fits) fail("a constant's data does not fit its shape {}", to_string(value.type.shape));
  return value;
}

Op decode_op(const ProtoReader& message) {
  Op op = {.type = decode_name(message.bytes(field::Operation::kType))};
  const std::vector<ProtoReader> outputs = message.messages(field::Operation::kOutputs);
  if (outputs.size() != 1) fail("a {} op has {} outputs", op.type, outputs.size());
  op.output = decode_variable(outputs[0]);
  for (const ProtoReader& entry : message.messages(field::Operation::kInputs)) {
    const std::string parameter = decode_name(entry.bytes(field::MapEntry::kKey));
    for (const ProtoReader& binding :
         entry.message(field::MapEntry::kValue).messages(field::Argument::kBindings)) {
      if (binding.has(field::Binding::kValue)) {
        op.values[parameter] = decode_value(binding.message(field::Binding::kValue));
      } else {
        op.inputs[parameter].push_back(decode_name(binding.bytes(field::Binding::kName)));
      }
    }
  }
  for (const ProtoReader& entry : message.messages(field::Operation::kAttributes)) {
    op.attributes[decode_name(entry.bytes(field::MapEntry::kKey))] =
        decode_value(entry.message(field::MapEntry::kValue));
  }
  if (op.attributes.erase("name") == 0) fail("op {} has no name attribute", op.output.name);
  return op;
}

std::vector<Variable> decode_features(const ProtoReader& description, int list) {
  std::vector<Variable> features;
  for (const ProtoReader& feature : description.messages(list)) {
    const std::string name = decode_name(feature.bytes(field::FeatureDescription::kName));
    const ProtoReader array =
        feature.message(field::FeatureDescription::kType).message(field::FeatureType::kMultiArray);
    if (array.number(field::ArrayFeatureType::kDataType) != kF16Array) {
      fail("feature {} is not an f16 array", name);
    }
    features.push_back({name, {Element::kF16, array.packed(field::ArrayFeatureType::kShape)}});
  }
  return features;
}

Program decode_function(const ProtoReader& entry, std::string_view opset) {
  const ProtoReader function = entry.message(field::MapEntry::kValue);
  if (function.bytes(field::Function::kOpset) != opset) fail("the opset is not {}", opset);
  const ProtoReader block = only_entry(function, field::Function::kBlocks, opset);

  Program program = {decode_name(entry.bytes(field::MapEntry::kKey))};
  std::map<std::string, TensorType> defined;
  const auto define = [&](const Variable& variable) {
    if (!defined.emplace(variable.name, variable.type).second)
      fail("{} is defined twice", variable.name);
  };
  const auto look_up = [&](const std::string& name) {
    if (!defined.contains(name)) fail("{} is used before it is defined", name);
    return Variable{name, defined.at(name)};
  };
  for (const ProtoReader& input : function.messages(field::Function::kInputs)) {
    define(program.inputs.emplace_back(decode_variable(input)));
  }
  for (const std::string_view message : block.repeated(field::Block::kOperations)) {
    const Op& op = program.ops.emplace_back(decode_op(ProtoReader(message)));
    for (const auto& input : op.inputs) {
      for (const std::string& name : input.second) look_up(name);
    }
    define(op.output);
  }
  for (const std::string_view name : block.repeated(field::Block::kOutputs)) {
    program.outputs.push_back(look_up(decode_name(name)));
  }

  return program;
}

bool describes(const ProtoReader& description, const std::vector<Program>& functions) {
  using Whole = field::ModelDescription;
  using One = field::FunctionDescription;
  const auto has_features = [](const ProtoReader& one, int in, int out, const Program& program) {
    return decode_features(one, in) == program.inputs &&
           decode_features(one, out) == program.outputs;
  };
  if (functions.size() == 1) {
    return functions[0].name == kOnlyFunction &&
           has_features(description, Whole::kInput, Whole::kOutput, functions[0]);
  }
  return !functions.empty() && description.bytes(Whole::kDefaultFunction) == functions[0].name &&
         std::ranges::equal(description.messages(Whole::kFunctions), functions,
                            [&](const ProtoReader& one, const Program& program) {
                              return one.bytes(One::kName) == program.name &&
                                     has_features(one, One::kInput, One::kOutput, program);
                            });
}

}  // namespace

std::vector<Program> decode_model(std::string_view bytes) {
  const ProtoReader model(bytes);
  const ProtoReader program = model.message(field::Model::kProgram);
  const std::uint64_t version = model.number(field::Model::kVersion);
  if ((version != kMacOs14 && version != kMacOs15) ||
      program.number(field::Program::kVersion) != 1) {
    fail("the model is not an ML Program of specification version {} or {}", kMacOs14, kMacOs15);
  }
  std::vector<Program> functions;
  for (const ProtoReader& entry : program.messages(field::Program::kFunctions))
    functions.push_back(decode_function(entry, opset_of(static_cast<int>(version))));
  if (!describes(model.message(field::Model::kDescription), functions))
    fail("the model's description disagrees with its program's inputs or outputs");
  return functions;
}

}  // namespace pd::coreml

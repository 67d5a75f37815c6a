// Compute devices and MLComputePlan. The plan lists the package's real ops; its costs are made up.

#include "backends/coreml/ane/stand_in/model.h"
#include "backends/coreml/package/reader.h"

namespace pd::stand_in {
namespace {

constexpr const char* kCpu = "MLCPUComputeDevice";
constexpr const char* kGpu = "MLGPUComputeDevice";
constexpr const char* kNeuralEngine = "MLNeuralEngineComputeDevice";

Id available_devices(Id, Sel) {
  std::vector<Id> devices = {make(kCpu), make(kGpu)};
  if (!fault("system:intel")) devices.push_back(make(kNeuralEngine));
  return make_array(devices);
}

Id make_plan(const coreml::Program& program) {
  std::vector<Id> ops;
  ops.reserve(program.ops.size());
  for (const coreml::Op& op : program.ops) {
    Id name = make_string(op.type == "const" ? op.type : "ios17." + op.type);
    ops.push_back(make("MLModelStructureProgramOperation", op.type, {{"operatorName", name}}));
  }
  Id block = make("MLModelStructureProgramBlock", {}, {{"operations", make_array(ops)}});
  Id main = make("MLModelStructureProgramFunction", {}, {{"block", block}});
  Id all =
      make("MLModelStructureProgram", {}, {{"functions", make_dictionary({{program.name, main}})}});
  Id structure = make("MLModelStructure", {}, {{"program", all}});
  return make("MLComputePlan", 1.0 / ops.size(), {{"modelStructure", structure}});
}

void load_plan(Id, Sel, Id url, Id configuration, Id block) {
  run_later([folder = compiled_folder(url, configuration), function = function_in(configuration),
             refuse = misbehave("plan"), handler = Block(block, "@@")]() mutable {
    if (refuse) return handler(Id{}, make_error("told to fail at planning"));
    handler(make_plan(coreml::Package(folder).function(function)), Id{});
  });
}

const std::string& type_of(Id op) {
  return state<std::string>(op, "MLModelStructureProgramOperation");
}

Id device_usage(Id, Sel, Id op) {
  if (type_of(op).starts_with("const")) return nullptr;
  const char* device = fault("plan:cpu") ? kCpu : kNeuralEngine;
  if (fault("plan:mixed") && type_of(op) == "softmax") device = kCpu;
  if (fault("plan:mixed") && type_of(op) == "tanh") device = kGpu;
  return make("MLComputePlanDeviceUsage", {}, {{"preferredComputeDevice", make(device)}});
}

Id estimated_cost(Id self, Sel, Id op) {
  if (type_of(op).starts_with("const") || type_of(op) == "reshape") return nullptr;
  return make("MLComputePlanCost", state<double>(self, "MLComputePlan"));
}

double weight(Id self, Sel) { return state<double>(self, "MLComputePlanCost"); }

}  // namespace

Methods plan_methods() {
  return {{"+MLModel availableComputeDevices", method(available_devices)},
          // These classes exist, and have no method that may be called.
          {"-MLCPUComputeDevice init", nullptr},
          {"-MLGPUComputeDevice init", nullptr},
          {"-MLNeuralEngineComputeDevice init", nullptr},
          {"+MLComputePlan loadContentsOfURL:configuration:completionHandler:", method(load_plan)},
          {"-MLComputePlan modelStructure", method(property)},
          {"-MLComputePlan computeDeviceUsageForMLProgramOperation:", method(device_usage)},
          {"-MLComputePlan estimatedCostOfMLProgramOperation:", method(estimated_cost)},
          {"-MLComputePlanDeviceUsage preferredComputeDevice", method(property)},
          {"-MLComputePlanCost weight", method(weight)},
          {"-MLModelStructure program", method(property)},
          {"-MLModelStructureProgram functions", method(property)},
          {"-MLModelStructureProgramFunction block", method(property)},
          {"-MLModelStructureProgramBlock operations", method(property)},
          {"-MLModelStructureProgramOperation operatorName", method(property)}};
}

}  // namespace pd::stand_in

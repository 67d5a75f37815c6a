#include "backends/coreml/ane/placement.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backends/coreml/ane/block.h"
#include "backends/coreml/ane/compiled_model.h"

namespace pd {

std::string AnePlacement::summary() const {
  if (!unknown.empty()) return fmt::format("unknown ({})", unknown);
  std::string shares = fmt::format("{:.0f}% Neural Engine, {:.0f}% GPU, {:.0f}% CPU",
                                   100 * neural_engine, 100 * gpu, 100 * cpu);
  if (ops_elsewhere.empty()) return shares;
  std::vector<std::string> ops;
  ops.reserve(ops_elsewhere.size());
  for (const auto& [op, count] : ops_elsewhere) ops.push_back(fmt::format("{} {}", count, op));
  return fmt::format("{} (elsewhere: {})", shares, fmt::join(ops, ", "));
}

namespace ane {
namespace {

void normalise(AnePlacement& placement) {
  const double total = placement.neural_engine + placement.gpu + placement.cpu;
  if (!(total > 0)) {
    placement = {.unknown = "the compute plan gives no costs"};
    return;
  }
  placement.neural_engine /= total;
  placement.gpu /= total;
  placement.cpu /= total;
}

AnePlacement add_up(const ObjC& objc, Id plan, const std::string& function_name) {
  Id program = objc.send(objc.send(plan, "modelStructure"), "program");
  Id function =
      objc.send(objc.send(program, "functions"), "objectForKey:", objc.string(function_name));
  AnePlacement placement;
  for (Id op : objc.elements(objc.send(objc.send(function, "block"), "operations"))) {
    Id usage = objc.send(plan, "computeDeviceUsageForMLProgramOperation:", op);
    if (!usage) continue;  // a constant runs nowhere
    Id device = objc.send(usage, "preferredComputeDevice");
    Id cost = objc.send(plan, "estimatedCostOfMLProgramOperation:", op);
    const double weight = cost ? objc.send<double>(cost, "weight") : 0;
    if (objc.is_a(device, "MLNeuralEngineComputeDevice")) {
      placement.neural_engine += weight;
      continue;
    }
    (objc.is_a(device, "MLGPUComputeDevice") ? placement.gpu : placement.cpu) += weight;
    // A name may start with its opset, as in "ios17.conv".
    const std::string name = objc.text(objc.send(op, "operatorName"));
    ++placement.ops_elsewhere[name.substr(name.rfind('.') + 1)];
  }
  normalise(placement);
  return placement;
}

}  // namespace

bool has_neural_engine(const ObjC& objc) {
  const Pool pool(objc);
  return std::ranges::any_of(
      objc.elements(objc.send(objc.type("MLModel"), "availableComputeDevices")),
      [&](Id device) { return objc.is_a(device, "MLNeuralEngineComputeDevice"); });
}

AnePlacement read_placement(const ObjC& objc, const std::filesystem::path& compiled,
                            const std::string& function) {
  if (!objc.has_class("MLComputePlan")) return {.unknown = "compute plans need macOS 14.4"};
  const Pool pool(objc);
  AnePlacement placement;
  try {
    const Ref units = configuration(objc, function);
    const auto failure = await_result(
        objc,
        [&](Id block) {
          objc.send<void>(objc.type("MLComputePlan"),
                          "loadContentsOfURL:configuration:completionHandler:",
                          objc.folder_url(compiled), units.get(), block);
        },
        [&](Id plan) { placement = add_up(objc, plan, function); });
    if (failure) placement.unknown = "Core ML gave no compute plan: " + *failure;
  } catch (const Error& error) {
    placement = {.unknown = error.what()};
  }
  return placement;
}

AnePlacement combine(std::span<const AnePlacement> parts) {
  AnePlacement all;
  for (const AnePlacement& part : parts) {
    if (!part.unknown.empty()) return part;
    all.neural_engine += part.neural_engine;
    all.gpu += part.gpu;
    all.cpu += part.cpu;
    for (const auto& [op, count] : part.ops_elsewhere) all.ops_elsewhere[op] += count;
  }
  normalise(all);
  return all;
}

}  // namespace ane
}  // namespace pd

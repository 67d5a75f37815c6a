#include "backends/coreml/sim/simulator.h"

#include <mutex>

#include "backends/coreml/package/reader.h"
#include "backends/coreml/sim/ops.h"
#include "base/error.h"
#include "base/numbers.h"

namespace pd::coreml::sim {
namespace {

// What all packages of one simulator take turns on.
struct Shared {
  explicit Shared(int threads) : machine(threads) {}

  std::mutex mutex;
  Machine machine;
  std::vector<Buffer> registers;
};

Kernel check_op(const std::string& type, Parameters& parameters) {
  const std::map<std::string_view, Kernel (*)(Parameters&)> known = {
      {"add", add},
      {"concat", concat},
      {"conv", conv},
      {"layer_norm", layer_norm},
      {"matmul", matmul},
      {"mul", mul},
      {"reshape", reshape},
      {"sigmoid", sigmoid},
      {"slice_by_index", slice_by_index},
      {"softmax", softmax}};
  if (!known.contains(type)) fail("this type of op is not simulated");
  return known.at(type)(parameters);
}

template <class Arrays>
void check_arrays(const Arrays& arrays, const std::vector<Variable>& features, const char* kind) {
  for (const Variable& feature : features) {
    const auto found = arrays.find(feature.name);
    if (found == arrays.end()) fail("the package's {} {} is missing", kind, feature.name);
    if (found->second.size() != count_of(feature.type.shape)) {
      fail("the package's {} {} has shape {}, but was given {} numbers", kind, feature.name,
           to_string(feature.type.shape), found->second.size());
    }
  }
  for (const auto& array : arrays) {
    if (std::ranges::find(features, array.first, &Variable::name) == features.end()) {
      fail("the package has no {} {}", kind, array.first);
    }
  }
}

class SimulatedPackage : public LoadedPackage {
 public:
  SimulatedPackage(const std::filesystem::path& folder, std::shared_ptr<Shared> shared)
      : package_(folder), program_(package_.program()), shared_(std::move(shared)) {
    Definitions definitions;
    for (const Variable& input : program_.inputs) definitions[input.name] = {input.type};
    for (const Op& op : program_.ops) {
      try {
        if (!Constant::defined_by(op)) add_instruction(op, definitions);
      } catch (const Error& error) {
        fail("cannot simulate {}: {} op {}: {}", folder.string(), op.type, op.output.name,
             error.what());
      }
      definitions[op.output.name] = {op.output.type, &op};
    }
    assign_registers();
    for (const Variable& output : program_.outputs) {
      if (!register_of_.contains(output.name)) {
        fail("cannot simulate {}: output {} is a constant", folder.string(), output.name);
      }
    }
  }

  void predict(const Inputs& inputs, const Outputs& outputs) override {
    check_arrays(inputs, program_.inputs, "input");
    check_arrays(outputs, program_.outputs, "output");
    const std::lock_guard lock(shared_->mutex);
    if (shared_->registers.size() < registers_) shared_->registers.resize(registers_);
    largest_ = 0;
    for (const auto& [name, values] : inputs) {
      convert(values.data(), DType::kF16, writable(name, values.size()), DType::kF32,
              values.size());
    }
    for (const Instruction& instruction : instructions_) execute(instruction);
    package_.check_files();
    for (const auto& [name, values] : outputs) {
      convert(readable(name), DType::kF32, values.data(), DType::kF16, values.size());
    }
  }

  float largest_activation() const override { return largest_; }

 private:
  struct Instruction {
    const Op* op = nullptr;
    Kernel kernel;
    std::vector<std::string> operands;
  };

  void add_instruction(const Op& op, const Definitions& definitions) {
    Parameters parameters(package_, definitions, op);
    Instruction instruction = {&op, check_op(op.type, parameters)};
    instruction.operands = parameters.finish();
    if (op.output.type != TensorType{Element::kF16, instruction.kernel.shape}) {
      fail("its result is f16 of shape {}, not as declared with shape {}",
           to_string(instruction.kernel.shape), to_string(op.output.type.shape));
    }
    for (const std::string& operand : instruction.operands) {
      const Op* source = definitions.at(operand).op;
      if (!source) continue;
      if (Constant::defined_by(*source))
        constants_[operand] = Constant(package_, *source).read_all();
      if (op.type == "softmax" && source->type == "add") masked_.insert(source);
    }
    instructions_.push_back(std::move(instruction));
  }

  // A variable's register is used again after the last instruction that reads it.
  void assign_registers() {
    std::map<std::string, const Instruction*> last_reader;
    for (const Instruction& instruction : instructions_) {
      for (const std::string& operand : instruction.operands) last_reader[operand] = &instruction;
    }
    for (const Variable& output : program_.outputs) last_reader.erase(output.name);
    for (const Variable& input : program_.inputs) register_of_[input.name] = registers_++;
    std::vector<std::size_t> idle;
    for (const Instruction& instruction : instructions_) {
      if (idle.empty()) idle.push_back(registers_++);
      register_of_[instruction.op->output.name] = idle.back();
      idle.pop_back();
      for (const std::string& operand : instruction.operands) {
        const auto last = last_reader.find(operand);
        if (last == last_reader.end() || last->second != &instruction ||
            constants_.contains(operand))
          continue;
        idle.push_back(register_of_.at(operand));
        last_reader.erase(last);
      }
    }
  }

  float* writable(const std::string& name, std::size_t count) {
    return shared_->registers[register_of_.at(name)].fit<float>(count);
  }

  const float* readable(const std::string& name) const {
    const auto constant = constants_.find(name);
    return constant != constants_.end() ? constant->second.data()
                                        : shared_->registers[register_of_.at(name)].as<float>();
  }

  void execute(const Instruction& instruction) {
    Machine& machine = shared_->machine;
    const std::size_t count = count_of(instruction.kernel.shape);
    float* out = writable(instruction.op->output.name, count);
    std::vector<const float*> operands;
    operands.reserve(instruction.operands.size());
    for (const std::string& name : instruction.operands) operands.push_back(readable(name));
    instruction.kernel.run(machine, operands, out);
    if (!instruction.kernel.rounds) return;

    std::vector<float> largest(machine.pool.size());
    machine.split(count, 1, [&](std::size_t begin, std::size_t end, int thread) {
      largest[thread] = std::max(largest[thread], machine.kernels.round(out + begin, end - begin));
    });
    if (!masked_.contains(instruction.op)) largest_ = std::max(largest_, std::ranges::max(largest));
  }

  Package package_;
  const Program& program_;
  std::shared_ptr<Shared> shared_;
  std::vector<Instruction> instructions_;
  std::map<std::string, std::vector<float>> constants_;  // those that are operands
  std::map<std::string, std::size_t> register_of_;       // all other variables
  std::size_t registers_ = 0;
  // Sums that feed a softmax. Their size is the mask's, so they do not count as activations.
  std::set<const Op*> masked_;
  float largest_ = 0;
};

class Simulator : public Executor {
 public:
  explicit Simulator(int threads) : shared_(std::make_shared<Shared>(std::max(threads, 1))) {}

  std::unique_ptr<LoadedPackage> load(const std::filesystem::path& package) override {
    return std::make_unique<SimulatedPackage>(package, shared_);
  }

 private:
  std::shared_ptr<Shared> shared_;
};

}  // namespace
}  // namespace pd::coreml::sim

namespace pd::coreml {

std::unique_ptr<Executor> make_simulator(int threads) {
  return std::make_unique<sim::Simulator>(threads);
}

}  // namespace pd::coreml

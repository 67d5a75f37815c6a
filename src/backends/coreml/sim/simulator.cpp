#include "backends/coreml/sim/simulator.h"

#include <cmath>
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
      {"abs", abs},
      {"add", add},
      {"exp", exp},
      {"maximum", maximum},
      {"minimum", minimum},
      {"reduce_max", reduce_max},
      {"sub", sub},
      {"concat", concat},
      {"conv", conv},
      {"layer_norm", layer_norm},
      {"matmul", matmul},
      {"mul", mul},
      {"reshape", reshape},
      {"tanh", tanh},
      {"slice_by_index", slice_by_index},
      {"softmax", softmax}};
  if (!known.contains(type)) fail("this type of op is not simulated");
  return known.at(type)(parameters);
}

void check_size(const Variable& feature, std::size_t size) {
  if (size != count_of(feature.type.shape)) {
    fail("the package's {} has shape {}, but was given {} numbers", feature.name,
         to_string(feature.type.shape), size);
  }
}

const Variable& named(const std::vector<Variable>& features, const std::string& name) {
  const auto found = std::ranges::find(features, name, &Variable::name);
  if (found == features.end()) fail("the package has no array {}", name);
  return *found;
}

class SimulatedPackage : public LoadedPackage {
 public:
  SimulatedPackage(const std::filesystem::path& folder, const std::string& function,
                   std::shared_ptr<Shared> shared)
      : package_(folder), program_(package_.function(function)), shared_(std::move(shared)) {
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

  bool has_input(const std::string& name) const override {
    return std::ranges::count(program_.inputs, name, &Variable::name) > 0;
  }

  void write(const std::string& name, Range columns, std::span<const Half> numbers) override {
    const Shape& shape = named(program_.inputs, name).type.shape;
    const std::size_t width = shape.empty() ? 1 : shape.back();
    std::vector<Half>& kept = inputs_[name];
    kept.resize(count_of(shape));
    check_columns(name, kept.size() / width, width, columns, numbers.size());
    for (std::size_t row = 0; row < kept.size() / width; ++row) {
      std::ranges::copy(numbers.subspan(row * columns.size(), columns.size()),
                        &kept[row * width + columns.begin]);
    }
  }

  void predict(const Outputs& outputs) override {
    for (const auto& [name, values] : outputs)
      check_size(named(program_.outputs, name), values.size());
    const std::lock_guard lock(shared_->mutex);
    if (shared_->registers.size() < registers_) shared_->registers.resize(registers_);
    largest_ = 0;
    for (const Variable& input : program_.inputs) {
      std::vector<Half>& values = inputs_[input.name];
      values.resize(count_of(input.type.shape));
      float* wide = writable(input.name, values.size());
      convert(values.data(), DType::kF16, wide, DType::kF32, values.size());
      std::replace_if(wide, wide + values.size(), [](float x) { return std::isnan(x); }, INFINITY);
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
      largest[thread] = std::max(largest[thread], machine.kernels.round(out + begin, end - begin,
                                                                        instruction.kernel.limit));
    });
    if (!masked_.contains(instruction.op)) largest_ = std::max(largest_, std::ranges::max(largest));
  }

  Package package_;
  const Program& program_;
  std::shared_ptr<Shared> shared_;
  std::map<std::string, std::vector<Half>> inputs_;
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

  std::unique_ptr<LoadedPackage> load(const std::filesystem::path& package,
                                      const std::string& function) override {
    return std::make_unique<SimulatedPackage>(package, function, shared_);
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

// Runs a package's last function once on the simulator. Each input and output is a file of raw f16
// in FOLDER, named after its feature.

#include <cstring>
#include <span>
#include <vector>

#include "backends/coreml/arrays.h"
#include "backends/coreml/package/reader.h"
#include "backends/coreml/sim/simulator.h"
#include "base/error.h"
#include "base/files.h"

namespace pd::coreml {
namespace {

void predict(const std::filesystem::path& path, const std::filesystem::path& folder) {
  const Package package(path);
  std::map<std::string, std::vector<std::uint16_t>> arrays;
  const Program& program = package.functions().back();
  const auto loaded = make_simulator(1)->load(path, program.name);
  Outputs outputs;
  for (const Variable& input : program.inputs) {
    const std::string bytes = read_file(folder / input.name);
    std::vector<std::uint16_t>& array = arrays[input.name];
    array.resize(bytes.size() / 2);
    std::memcpy(array.data(), bytes.data(), 2 * array.size());
    test::write_input(*loaded, input, array);
  }
  for (const Variable& output : program.outputs) {
    arrays[output.name].resize(count_of(output.type.shape));
    outputs[output.name] = arrays[output.name];
  }
  loaded->predict(outputs);
  for (const auto& [name, array] : outputs) {
    write_file(folder / name, {reinterpret_cast<const char*>(array.data()), array.size_bytes()});
  }
}

}  // namespace
}  // namespace pd::coreml

int main(int argc, char** argv) {
  try {
    if (argc != 3) pd::fail("usage: coreml_predict PACKAGE FOLDER");
    pd::coreml::predict(argv[1], argv[2]);
  } catch (const pd::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}

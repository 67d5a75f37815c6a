#pragma once

#include "backends/coreml/executor.h"
#include "backends/coreml/package/program.h"

namespace pd::test {

// Writes a whole input.
inline void write_input(coreml::LoadedPackage& package, const coreml::Variable& input,
                        std::span<const coreml::Half> numbers) {
  package.write(input.name, {0, input.type.shape.back()}, numbers);
}

}  // namespace pd::test

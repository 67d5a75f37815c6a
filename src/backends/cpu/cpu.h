#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/backend.h"

namespace pd {

// The instruction sets that this processor has kernels for, best first.
std::vector<std::string> cpu_instruction_sets();

// SIMD kernels on a pool of threads, with paged f16 KV. Its runners share one copy of a
// Model's weights. Plain ones stay where they are; quantised ones are packed, and meet inputs
// rounded to 8 bits. `instruction_set` is one of cpu_instruction_sets(), or "" for the best.
// Neither the batch nor the threads change a bit of a token's logits, except with f16 or bf16
// weights on "amx".
std::unique_ptr<Backend> make_cpu_backend(const std::string& instruction_set = "");

}  // namespace pd

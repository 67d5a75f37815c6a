#pragma once

#include <string>

#include "device/host_products.h"

namespace pd {

// With the kernels of the cpu device. `instruction_set` is as for make_cpu_backend.
MakeHostProducts cpu_products(const std::string& instruction_set = "");

}  // namespace pd

#include "engine/options.h"

#include "base/error.h"

namespace pd {

void choose_weights(const std::string& name, WeightOptions& out) {
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (name == name_of(type)) out.type = type;
  }
  out.bits = name == "q8" ? 8 : name == "q4" ? 4 : 0;
  if (name != "auto" && !out.type && out.bits == 0) {
    fail<UsageError>("--weights {} is not supported; use auto, f32, f16, bf16, q8 or q4", name);
  }
}

}  // namespace pd

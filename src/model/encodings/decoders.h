#pragma once

#include <memory>
#include <string>

#include "model/encodings/settings.h"
#include "model/encodings/stored.h"

// Each returns the weight `name`, such as "lm_head.weight", if the folder has it in one of that
// function's encodings, and otherwise null. Nothing is copied, so `tensors` must outlive the
// result. They throw Error if its tensors do not fit each other or `shape`.
namespace pd::encodings {

// FP8 and FP4, as transformers, compressed-tensors, ModelOpt and MLX store them.
std::unique_ptr<Quantised> find_floats(const Tensors& tensors, const std::string& name,
                                       const Shape& shape);

// Whole numbers with zero points, as GPTQ, AWQ and compressed-tensors store them.
std::unique_ptr<Quantised> find_integers(const Tensors& tensors, const std::string& name,
                                         const Shape& shape, const Settings& settings);

// "lm_head" for "lm_head.weight"; any other name stays as it is.
inline std::string module_of(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
}

// The tensor that holds the weight's numbers or codes, or null.
inline const Tensor* find_codes(const Tensors& tensors, const std::string& name) {
  for (const std::string& each :
       {name, name + "_packed", name + "_blocks", module_of(name) + ".qweight"}) {
    if (const Tensor* tensor = tensors.find(each)) return tensor;
  }
  return nullptr;
}

}  // namespace pd::encodings

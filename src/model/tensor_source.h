#pragma once

#include <string>
#include <vector>

#include "model/matrix.h"

namespace pd {

// Where a model's tensors come from, by their Hugging Face names.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual bool has(const std::string& name) const = 0;

  // `shape` has one or two dimensions; a vector comes back as one row. The data lives as long as
  // the source. Throws Error if the tensor is missing or has another shape or an unusable type.
  virtual Matrix get(const std::string& name, const std::vector<int>& shape) = 0;

  // See Model::check_files.
  virtual void check_files() const {}
};

}  // namespace pd

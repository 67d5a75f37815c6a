#include "model/matrix.h"

#include <vector>

namespace pd {

std::string Matrix::type_name() const {
  return quantised ? quantised->name() : std::string(name_of(type));
}

void Matrix::read_row(int index, void* out, DType out_type) const {
  if (!quantised) return convert(row(index), type, out, out_type, cols);
  CodedRow coded(quantised->scheme(), cols);
  quantised->decode(index, coded);
  std::vector<float> weights(cols);
  coded.expand(weights.data());
  convert(weights.data(), DType::kF32, out, out_type, cols);
}

void Matrix::release(Range part) const {
  if (quantised) quantised->release(part);
  if (file) file->release({row(part.begin), row(part.end)});
}

}  // namespace pd
